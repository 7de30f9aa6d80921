// Operands of contractions. Each is a matrix of lines by depth, where the sum runs over the depth:
// a line is a row of a left operand or a column of a right one.

template <bool FIRST, class A, class B> struct tf_picker { typedef A Type; };
template <class A, class B> struct tf_picker<false, A, B> { typedef B Type; };
template <bool FIRST, class A, class B> using tf_pick = typename tf_picker<FIRST, A, B>::Type;

// What products of elements are summed in. Integers are unsigned, so that they wrap.
template <class T> using tf_sum = tf_pick<sizeof(T) == 1, u32, float>;
template <class Sum> constexpr bool tf_is_integer = (Sum)0.5f == 0;

// Four bytes of 1. A byte times this fills a word.
#define TF_ONES 0x01010101u

// Where an element is. The address of one that is not inside means nothing.
template <class T> struct tf_source {
  const T* address;
  bool inside;
  // A word of what it reads as if it is not inside. Only bytes may have another value than 0.
  u32 padding;

  // The bits of an element of one or two bytes.
  TF_INLINE u32 bits() const {
    typedef tf_pick<sizeof(T) == 1, u8, u16> Bits;
    return inside ? *(const Bits*)address : (Bits)padding;
  }
};

template <class T, int LINES, int DEPTH, bool IS_DEEP> struct tf_tile;

template <class T, bool IS_DEEP, int LEAST_RUN, class I, class At> struct tf_view {
  typedef T Element;
  typedef I Index;
  template <int LINES, int DEPTH> using Tile = tf_tile<T, LINES, DEPTH, IS_DEEP>;
  // Whether neighbours in memory run along the depth, and not across the lines.
  static constexpr bool DEEP = IS_DEEP;
  // Whether each chunk of 16 bytes in that direction is contiguous, aligned, and all inside or not.
  bool chunked;
  // The elements of which that holds in any case.
  static constexpr int GRAIN = LEAST_RUN;
  // Gives the tf_source at a line and a depth.
  At at;
};

template <class T, bool DEEP, int GRAIN, class I, class At>
TF_INLINE tf_view<T, DEEP, GRAIN, I, At> tf_operand(bool chunked, At at) {
  return {chunked, at};
}

// An element, or 0 if it is not inside.
template <class View>
TF_INLINE auto tf_element(const View& view, typename View::Index line, typename View::Index k) {
  const auto source = view.at(line, k);
  return source.inside ? tf_widen(*source.address) : decltype(tf_widen(*source.address)){};
}

// Elements that stay packed in registers until they are used.
template <class T, int COUNT = 16 / sizeof(T)> struct tf_chunk {
  static constexpr int SIZE = COUNT, WORDS = COUNT * sizeof(T) / 4;
  tf_vector<u32, WORDS> words;

  TF_INLINE float operator[](int e) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words.lane[e]);
    else return tf_widen(T{(u16)(words.lane[e / 2] >> e % 2 * 16)});
  }

  // Reads itself, at most RUN elements at a time.
  template <int RUN, bool DEEP, class View, class I>
  TF_INLINE void gather(const View& view, I line, I k) {
    constexpr int STEP = RUN < SIZE ? RUN : SIZE, STEP_WORDS = STEP * sizeof(T) / 4;
    constexpr int EACH = sizeof(T);
    #pragma unroll
    for (int e = 0; e < SIZE; e += STEP) {
      const auto source = DEEP ? view.at(line, k + e) : view.at(line + e, k);
      if constexpr (STEP_WORDS > 0) {
        tf_vector<u32, STEP_WORDS> run;
        #pragma unroll
        for (int w = 0; w < STEP_WORDS; ++w) run.lane[w] = source.padding;
        if (source.inside) run = tf_load<STEP_WORDS>((const u32*)source.address);
        #pragma unroll
        for (int w = 0; w < STEP_WORDS; ++w) words.lane[e * EACH / 4 + w] = run.lane[w];
      } else {
        words.lane[e * EACH / 4] |= source.bits() << e * EACH % 4 * 8;
      }
    }
  }
};

// The chunk that starts at an element, and runs along the depth if DEEP or else across the lines.
// It has 16 bytes unless a COUNT of elements is given.
template <bool DEEP, int COUNT = 0, class View>
TF_INLINE auto tf_fetch(const View& view, typename View::Index line, typename View::Index k) {
  constexpr int CHUNK = 16 / sizeof(typename View::Element);
  tf_chunk<typename View::Element, COUNT ? COUNT : CHUNK> chunk = {};
  if (DEEP == View::DEEP && view.chunked) chunk.template gather<CHUNK, DEEP>(view, line, k);
  else chunk.template gather<DEEP == View::DEEP ? View::GRAIN : 1, DEEP>(view, line, k);
  return chunk;
}

// Which tile of which matrix a block computes.
struct tf_place {
  i32 batch, row, column;
};

// Blocks go down bands of 8 tiles, so that those that run together share both operands in L2.
TF_INLINE tf_place tf_locate(u32 rows, u32 columns) {
  const u32 batch = blockIdx.x / (rows * columns), tile = blockIdx.x % (rows * columns);
  const u32 top = tile / columns & ~7u, height = min(rows - top, 8u), rest = tile - top * columns;
  return {(i32)batch, (i32)(top + rest % height), (i32)(rest / height)};
}
