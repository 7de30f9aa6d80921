// Operands of contractions. Each is a matrix of lines by depth, where the sum runs over the depth:
// a line is a row of a left operand or a column of a right one.

// Where an element is. One that is not inside reads as 0, and its address means nothing.
template <class T> struct tf_source {
  const T* address;
  bool inside;
};

template <class T, bool IS_DEEP, class At> struct tf_view {
  typedef T Element;
  // Whether neighbours in memory run along the depth, and not across the lines.
  static constexpr bool DEEP = IS_DEEP;
  // Whether each chunk of 16 bytes in that direction is contiguous, aligned, and all inside or not.
  bool chunked;
  // Gives the tf_source at a line and a depth.
  At at;
};

template <class T, bool DEEP, class At>
TF_INLINE tf_view<T, DEEP, At> tf_operand(bool chunked, At at) {
  return {chunked, at};
}

template <class View> TF_INLINE float tf_element(const View& view, i64 line, i64 k) {
  const auto source = view.at(line, k);
  return source.inside ? tf_widen(*source.address) : 0.0f;
}

// Sixteen bytes of elements, which stay packed in four registers until they are used.
template <class T> struct tf_chunk {
  static constexpr int SIZE = 16 / sizeof(T);
  tf_vector<u32, 4> words;

  TF_INLINE float operator[](int e) const {
    if constexpr (SIZE == 4) return __uint_as_float(words.lane[e]);
    else return tf_widen(T{(u16)(words.lane[e / 2] >> e % 2 * 16)});
  }
};

// The chunk that starts at an element, and runs along the depth if DEEP or else across the lines.
template <bool DEEP, class View>
TF_INLINE tf_chunk<typename View::Element> tf_fetch(const View& view, i64 line, i64 k) {
  tf_chunk<typename View::Element> chunk = {};
  if (DEEP == View::DEEP && view.chunked) {
    const auto source = view.at(line, k);
    if (source.inside) chunk.words = tf_load<4>((const u32*)source.address);
    return chunk;
  }
  #pragma unroll
  for (int e = 0; e < chunk.SIZE; ++e) {
    const auto source = DEEP ? view.at(line, k + e) : view.at(line + e, k);
    if (!source.inside) continue;
    if constexpr (sizeof(*source.address) == 4) chunk.words.lane[e] = __float_as_uint(*source.address);
    else chunk.words.lane[e / 2] |= (u32)source.address->bits << e % 2 * 16;
  }
  return chunk;
}

// Which tile of which matrix a block computes.
struct tf_place {
  i64 batch, row, column;
};

// Blocks go down bands of 8 tiles, so that those that run together share both operands in L2.
TF_INLINE tf_place tf_locate(u32 rows, u32 columns) {
  const u32 batch = blockIdx.x / (rows * columns), tile = blockIdx.x % (rows * columns);
  const u32 top = tile / columns & ~7u, height = min(rows - top, 8u), rest = tile - top * columns;
  return {batch, top + rest % height, rest / height};
}
