// Matrices of small codes, with a scale and a zero point for each block of a line. Codes are decoded
// in registers, on their way to a tile or into a sum, and never reach global memory as floats.

// Codes that lie within one block. Those that are outside the matrix have a scale of 0.
template <int BITS, int COUNT> struct tf_piece {
  tf_chunk<u8, COUNT * BITS / 8> codes;
  float scale, zero;

  // Codes 4q to 4q + 3, in a byte each.
  TF_INLINE u32 quad(int q) const {
    const u32 word = codes.words.lane[q * BITS / 8];
    if constexpr (BITS == 8) {
      return word;
    } else if constexpr (BITS == 4) {
      return __byte_perm(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, q % 2 ? 0x7362 : 0x5140);
    } else {
      const u32 four = word >> q % 4 * 8 & 255;
      return (four | four << 6 | four << 12 | four << 18) & 0x03030303;
    }
  }

  // Code e less the zero point. A byte becomes the last place of 2^23, since a conversion is slower.
  TF_INLINE float operator[](int e) const {
    return __uint_as_float(__byte_perm(quad(e / 4), 0x4b000000, 0x7540 + e % 4)) - 8388608.0f - zero;
  }
};

// Stands for zero points that are all the middle code.
struct tf_middle {};
template <class Zero> constexpr bool tf_has_zeros = true;
template <> constexpr bool tf_has_zeros<tf_middle> = false;

// Calls `take` with this thread's share of the pieces of a tile: each piece, its line and its depth.
template <int THREADS, int LINES, int DEPTH, int COUNT, class Blocks, class I, class Take>
TF_INLINE void tf_each_piece(const Blocks& blocks, I line, I k, Take take) {
  constexpr u32 ACROSS = DEPTH / COUNT, PIECES = LINES * ACROSS;
  #pragma unroll
  for (u32 first = 0; first < PIECES; first += THREADS) {
    const u32 at = first + threadIdx.x;
    if (first + THREADS > PIECES && at >= PIECES) break;
    const int down = at / ACROSS, deeper = at % ACROSS * COUNT;
    take(blocks.template fetch<COUNT>(line + down, k + deeper), down, deeper);
  }
}

// The floats that codes stand for, which any warp for f32 can multiply.
template <int LINES, int DEPTH> struct tf_decoded_tile : tf_tile<float, LINES, DEPTH, true> {
  template <int THREADS, class Blocks, class I>
  TF_INLINE void fill(tf_copies&, const Blocks& blocks, I top, I first) {
    constexpr int COUNT = 32 / Blocks::BITS;
    typedef tf_piece<Blocks::BITS, COUNT> Piece;
    tf_each_piece<THREADS, LINES, DEPTH, COUNT>(blocks, top, first, [&](Piece piece, int line, int k) {
      tf_vector<float, COUNT> weights;
      #pragma unroll
      for (int e = 0; e < COUNT; ++e) weights.lane[e] = piece[e] * piece.scale;
      tf_store(this->at(line, k), weights);
    });
  }
};

// Codes less the middle one, as signed bytes. Each 32 in a line have a scale, and a zero point that
// is less the middle too.
template <int LINES, int DEPTH, bool ZEROS> struct tf_scaled_tile : tf_tile<i8, LINES, DEPTH, true> {
  static constexpr bool HAS_ZEROS = ZEROS;
  float scales[DEPTH / 32][LINES], zeros[DEPTH / 32][LINES];

  template <int THREADS, class Blocks, class I>
  TF_INLINE void fill(tf_copies&, const Blocks& blocks, I top, I first) {
    typedef tf_piece<Blocks::BITS, 32> Piece;
    tf_each_piece<THREADS, LINES, DEPTH, 32>(blocks, top, first, [&](Piece piece, int line, int k) {
      tf_vector<u32, 8> bytes;
      // Moving the middle to 128 carries into no neighbour, and then only the sign is wrong.
      #pragma unroll
      for (int q = 0; q < 8; ++q) bytes.lane[q] = piece.quad(q) + (128 - Blocks::MIDDLE) * TF_ONES ^ 128 * TF_ONES;
      tf_store((u32*)this->at(line, k), bytes);
      scales[k / 32][line] = piece.scale;
      if constexpr (ZEROS) zeros[k / 32][line] = piece.zero - Blocks::MIDDLE;
    });
  }
};

// An operand, made of a view of bytes and of views with an element for each block. SCALED says which
// of the two tiles it fills.
template <int CODE_BITS, int BLOCK, bool SCALED, class Codes, class Scale, class Zero> struct tf_blocks {
  typedef typename Codes::Index Index;
  static constexpr int BITS = CODE_BITS, MIDDLE = 1 << (BITS - 1);
  template <int LINES, int DEPTH>
  using Tile = tf_pick<SCALED, tf_scaled_tile<LINES, DEPTH, tf_has_zeros<Zero>>, tf_decoded_tile<LINES, DEPTH>>;
  Codes codes;
  Scale scale;
  Zero zero;

  template <int COUNT> TF_INLINE tf_piece<BITS, COUNT> fetch(Index line, Index k) const {
    static_assert(BLOCK % COUNT == 0);
    const tf_pick<sizeof(Index) == 4, u32, u64> place = k;
    tf_piece<BITS, COUNT> piece = {tf_fetch<true, COUNT * BITS / 8>(codes, line, place / (8 / BITS)),
                                   tf_element(scale, line, place / BLOCK), MIDDLE};
    if constexpr (tf_has_zeros<Zero>) piece.zero = tf_element(zero, line, place / BLOCK);
    return piece;
  }
};

template <int BITS, int BLOCK, bool SCALED, class Codes, class Scale, class Zero>
TF_INLINE tf_blocks<BITS, BLOCK, SCALED, Codes, Scale, Zero> tf_in_blocks(Codes codes, Scale scale, Zero zero) {
  return {codes, scale, zero};
}

// A sum of at most 32 products of bytes that starts from this is the bits of a float, from which
// `tf_small_sum` takes it faster than a conversion would.
#define TF_SMALL_START 0x4b400000u
TF_INLINE float tf_small_sum(u32 sum) { return __uint_as_float(sum) - __uint_as_float(TF_SMALL_START); }

// Multiplies scaled tiles on the tensor cores, 32 codes at a time, and scales each sum in f32. The
// left operand has no zero points.
template <class A, class B, int ROWS, int COLUMNS> struct tf_scaled_warp : tf_fragments<i8, ROWS, COLUMNS> {
  static constexpr bool UNROLLED = false;
  static constexpr int M = ROWS / 8, N = COLUMNS / 4;
  float sums[M][N];

  // Lane 4g + t gets rows g and g + 8 of a product, by columns 2t and 2t + 1.
  static TF_INLINE tf_vector<float, 4> product(const u32* x, const u32* y) {
    u32 c[4] = {TF_SMALL_START, TF_SMALL_START, TF_SMALL_START, TF_SMALL_START};
    tf_mma(i8{}, i8{}, c, x, y);
    return {tf_small_sum(c[0]), tf_small_sum(c[1]), tf_small_sum(c[2]), tf_small_sum(c[3])};
  }

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    const u32 ones[2] = {TF_ONES, TF_ONES};
    u32 y[N];
    this->template read<false>(y, b, left, k);
    #pragma unroll
    for (int i = 0; i < M; i += 2) {
      u32 x[4];
      this->template read<true>(x, a, top + 8 * i, k);
      tf_vector<float, 4> row_sums;
      if constexpr (B::HAS_ZEROS) row_sums = product(x, ones);
      #pragma unroll
      for (int j = 0; j < N; j += 2) {
        const auto exact = product(x, y + j);
        #pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int row = top + this->row(i + e / 2), column = left + this->column(j + e % 2);
          float part = exact.lane[e];
          if constexpr (B::HAS_ZEROS) part = fmaf(-b.zeros[k / 32][column], row_sums.lane[e], part);
          float& sum = sums[i + e / 2][j + e % 2];
          sum = fmaf(part * a.scales[k / 32][row], b.scales[k / 32][column], sum);
        }
      }
    }
  }
};

// Rounds a block of a row to multiples of a step, as docs/numerics.md defines. Eight lanes share the
// block, and a whole warp must call this. `take` gets the depth of each four elements, their
// multiples as signed bytes, and the step, which is NaN if an element is not finite.
template <int BLOCK, class A, class Take>
TF_INLINE void tf_round(const A& a, typename A::Index row, typename A::Index block, Take take) {
  const int first = threadIdx.x % 8 * 4;
  // The bits of magnitudes are in their order, with NaN last.
  u32 largest = 0;
  #pragma unroll 4
  for (int at = first; at < BLOCK; at += 32) {
    const auto x = tf_fetch<true>(a, row, block * BLOCK + at);
    #pragma unroll
    for (int e = 0; e < 4; ++e) largest = max(largest, x.words.lane[e] & 0x7fffffffu);
  }
  #pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  const float least = __uint_as_float(0x00800000u), nan = __uint_as_float(0x7fffffffu);
  const float step = largest < 0x7f800000u ? fmaxf(__uint_as_float(largest) / 127, least) : nan;
  #pragma unroll 1
  for (int at = first; at < BLOCK; at += 32) {
    const auto x = tf_fetch<true>(a, row, block * BLOCK + at);
    u32 word = 0;
    #pragma unroll
    for (int e = 0; e < 4; ++e) word |= (u32)(__float2int_rn(x[e] / step) & 255) << 8 * e;
    take(block * BLOCK + at, word, step);
  }
}

// The two ways for `tf_vector_blocks` to hold a part of each row in shared memory, as PIECES pieces
// of COUNT elements. The whole block calls `stage` for `count` elements from depth k. `dot` gives
// the sum of a piece's products with codes less their zero point.

template <int ROWS, int PIECES, int COUNT, int BLOCK> struct tf_exact_rows {
  // The padding spreads the pieces over all banks.
  alignas(16) u32 bits[ROWS][PIECES][COUNT + 4];

  template <class A, class I> TF_INLINE void stage(const A& a, int row, I k, int count) {
    #pragma unroll 2
    for (int at = threadIdx.x * 4; at < count; at += 1024) {
      tf_store(&bits[row][at / COUNT][at % COUNT], tf_fetch<true>(a, row, k + at).words);
    }
  }

  template <class Piece> TF_INLINE float dot(int row, int at, const Piece& piece) const {
    const tf_chunk<float, COUNT> x = {tf_load<COUNT>(bits[row][at])};
    float sum = 0;
    #pragma unroll
    for (int e = 0; e < COUNT; ++e) sum = fmaf(x[e], piece[e], sum);
    return sum;
  }
};

template <int ROWS, int PIECES, int COUNT, int BLOCK> struct tf_rounded_rows {
  alignas(16) u32 words[ROWS][PIECES][COUNT / 4];
  float steps[ROWS][PIECES];

  template <class A, class I> TF_INLINE void stage(const A& a, int row, I k, int count) {
    #pragma unroll 1
    for (I block = k / BLOCK; block * BLOCK < k + count; block += 32) {
      tf_round<BLOCK>(a, row, block + (int)threadIdx.x / 8, [&](I place, u32 word, float step) {
        if (place < k || place >= k + count) return;
        const u32 at = place - k;
        words[row][at / COUNT][at % COUNT / 4] = word;
        if (at % COUNT == 0) steps[row][at / COUNT] = step;
      });
    }
  }

  template <class Piece> TF_INLINE float dot(int row, int at, const Piece& piece) const {
    const auto x = tf_load<COUNT / 4>(words[row][at]);
    u32 products = TF_SMALL_START, sum = TF_SMALL_START;
    #pragma unroll
    for (int q = 0; q < COUNT / 4; ++q) {
      products = tf_dp4a(i8{}, u8{}, products, x.lane[q], piece.quad(q));
      sum = tf_dp4a(i8{}, u8{}, sum, x.lane[q], TF_ONES);
    }
    return fmaf(-piece.zero, tf_small_sum(sum), tf_small_sum(products)) * steps[row][at];
  }
};

// As the functions of vector.cu. Sixteen threads take a column, each with LOADS pieces of COUNT codes
// in flight. A piece meets many more bytes of the rows than it has itself, so the sixteen columns of
// a block share those through shared memory. That also rounds them once, without another launch.
template <template <int, int, int, int> class Rows, int ROWS, int LOADS, int COUNT, int BLOCK, class I,
          class A, class B, class Finish>
TF_INLINE void tf_vector_blocks(const A& a, int rows, const B& b, I left, I columns, I first, I last,
                                Finish finish) {
  constexpr int SPAN = 16 * LOADS * COUNT;
  __shared__ Rows<ROWS, 16 * LOADS, COUNT, BLOCK> staged;
  const int member = threadIdx.x % 16;
  const I column = left + (int)threadIdx.x / 16;
  float sums[ROWS] = {};
  #pragma unroll 1
  for (I k = first; k < last; k += SPAN) {
    tf_piece<B::BITS, COUNT> pieces[LOADS];
    #pragma unroll
    for (int u = 0; u < LOADS; ++u) pieces[u] = b.template fetch<COUNT>(column, k + (16 * u + member) * COUNT);
    const int count = min(last - k, (I)SPAN);
    if (k > first) __syncthreads();
    #pragma unroll 1
    for (int row = 0; row < rows; ++row) staged.stage(a, row, k, count);
    __syncthreads();
    #pragma unroll
    for (int u = 0; u < LOADS; ++u) {
      const int at = 16 * u + member;
      if (at * COUNT >= count) break;
      #pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        if (row > 0 && row >= rows) break;
        sums[row] = fmaf(staged.dot(row, at, pieces[u]), pieces[u].scale, sums[row]);
      }
    }
  }

  float total = 0;
  #pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    #pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], distance);
    if (member == row) total = sums[row];
  }
  if (member < rows && column < columns) finish(member, column, &total);
}
