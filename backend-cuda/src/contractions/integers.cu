// Exact products of bytes less their zero points, p for a row and q for a column.
//
// A difference has nine bits, which no instruction multiplies. So the bytes are multiplied as they
// are, and their sums are kept too:
//
//     sum (a - p) (b - q)  =  sum a b  -  q sum a  -  p (sum b - terms q)

// A view of bytes, with a view whose first element in each line is that line's zero point.
template <class View, class Zero> struct tf_centred : View {
  Zero zero;
};

template <class View, class Zero>
TF_INLINE tf_centred<View, Zero> tf_less(const View& codes, const Zero& zero) {
  return {codes, zero};
}

// The formula above. Where several threads share a sum, only one of them counts its terms.
TF_INLINE u32 tf_centred_sum(u32 products, u32 a_sum, u32 p, u32 b_sum, u32 q, u32 terms) {
  return products - q * a_sum - p * (b_sum - terms * q);
}

// Adds the four bytes of a word to a sum.
template <class T> TF_INLINE void tf_add_bytes(u32& sum, u32 word) {
  sum = tf_dp4a(T{}, u8{}, sum, word, TF_ONES);
}

// A thread's part of a sum, for `tf_vector_deep`.
template <class A, class B> struct tf_integer_dot {
  typedef typename A::Element Left;
  typedef typename B::Element Right;
  u32 products, a_sum, b_sum;

  TF_INLINE void add(const tf_chunk<Left>& x, const tf_chunk<Right>& y) {
    #pragma unroll
    for (int w = 0; w < 4; ++w) {
      products = tf_dp4a(Left{}, Right{}, products, x.words.lane[w], y.words.lane[w]);
      tf_add_bytes<Left>(a_sum, x.words.lane[w]);
      tf_add_bytes<Right>(b_sum, y.words.lane[w]);
    }
  }

  template <class I> TF_INLINE u32 total(const A& a, I row, const B& b, I column, u32 terms) const {
    const u32 p = tf_element(a.zero, row, 0), q = tf_element(b.zero, column, 0);
    return tf_centred_sum(products, a_sum, p, b_sum, q, terms);
  }
};

// Multiplies on the tensor cores. Lanes 4g to 4g + 3 share out row g and column g of each operand,
// and each sums the bytes that it holds.
template <class A, class B, int ROWS, int COLUMNS>
struct tf_integer_warp : tf_mma_warp<A, B, ROWS, COLUMNS> {
  static constexpr int M = ROWS / 8, N = COLUMNS / 4;
  u32 row_parts[M], column_parts[N / 2];

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    u32 x[2 * M], y[N];
    this->template read<true>(x, a, top, k);
    this->template read<false>(y, b, left, k);
    this->add_fragments(x, y);
    #pragma unroll
    for (int r = 0; r < 2 * M; ++r) tf_add_bytes<typename A::Element>(row_parts[r / 4 * 2 + r % 2], x[r]);
    #pragma unroll
    for (int r = 0; r < N; ++r) tf_add_bytes<typename B::Element>(column_parts[r / 2], y[r]);
  }

  static TF_INLINE u32 joined(u32 part) {
    part += __shfl_xor_sync(~0u, part, 1);
    return part + __shfl_xor_sync(~0u, part, 2);
  }
  TF_INLINE u32 row_sum(int i) const { return joined(row_parts[i]); }
  TF_INLINE u32 column_sum(int j) const {
    return __shfl_sync(~0u, joined(column_parts[j / 2]), this->column(j) % 8 * 4);
  }
};

// Multiplies on the ordinary cores, for a GPU whose tensor cores take no integers.
template <class A, class B, int ROWS, int COLUMNS> struct tf_dp4a_warp {
  typedef typename A::Element Left;
  typedef typename B::Element Right;
  static constexpr bool UNROLLED = false;
  static constexpr int STEP = 8, M = ROWS / 8, N = COLUMNS / 4;
  u32 sums[M][N], row_sums[M], column_sums[N];

  static TF_INLINE int row(int i) { return i * 8 + threadIdx.x % 32 / 4; }
  static TF_INLINE int column(int j) { return j * 4 + threadIdx.x % 4; }

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    tf_vector<u32, 2> y[N];
    #pragma unroll
    for (int j = 0; j < N; ++j) {
      y[j] = tf_load<2>((const u32*)b.at(left + column(j), k));
      #pragma unroll
      for (int w = 0; w < 2; ++w) tf_add_bytes<Right>(column_sums[j], y[j].lane[w]);
    }
    #pragma unroll
    for (int i = 0; i < M; ++i) {
      const auto x = tf_load<2>((const u32*)a.at(top + row(i), k));
      #pragma unroll
      for (int w = 0; w < 2; ++w) {
        tf_add_bytes<Left>(row_sums[i], x.lane[w]);
        #pragma unroll
        for (int j = 0; j < N; ++j) sums[i][j] = tf_dp4a(Left{}, Right{}, sums[i][j], x.lane[w], y[j].lane[w]);
      }
    }
  }

  TF_INLINE u32 row_sum(int i) const { return row_sums[i]; }
  TF_INLINE u32 column_sum(int j) const { return column_sums[j]; }
};

// Takes the zero points into a warp's sums, which start at `top` and `left`.
template <class Warp, class A, class B, class I>
TF_INLINE void tf_centre(Warp& warp, const A& a, I top, const B& b, I left, u32 terms) {
  u32 q[Warp::N], b_sums[Warp::N];
  #pragma unroll
  for (int j = 0; j < Warp::N; ++j) {
    q[j] = tf_element(b.zero, left + warp.column(j), 0);
    b_sums[j] = warp.column_sum(j);
  }
  #pragma unroll
  for (int i = 0; i < Warp::M; ++i) {
    const u32 p = tf_element(a.zero, top + warp.row(i), 0), a_sum = warp.row_sum(i);
    #pragma unroll
    for (int j = 0; j < Warp::N; ++j) {
      warp.sums[i][j] = tf_centred_sum(warp.sums[i][j], a_sum, p, b_sums[j], q[j], terms);
    }
  }
}
