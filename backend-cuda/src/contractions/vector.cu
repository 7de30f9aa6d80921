// Products of at most ROWS rows with a matrix, which is read once and straight into registers.
// Blocks have 256 threads, and each thread keeps four loads in flight. A load has as many elements
// as 16 bytes of the left operand, so weights in a half type are summed in the order of f32 ones.
// The functions sum over the depths from `first` to `last`, and call `finish` with each sum.

// A thread's part of a sum of products of floats.
template <class A, class B> struct tf_float_dot {
  float sum;

  template <class X, class Y> TF_INLINE void add(const X& x, const Y& y) {
    #pragma unroll
    for (int e = 0; e < X::SIZE; ++e) sum = fmaf(x[e], y[e], sum);
  }
  template <class I> TF_INLINE float total(const A&, I, const B&, I, u32) const { return sum; }
};

// For a matrix whose columns are contiguous. A team of 2^shift threads, from 4 to 256, takes one.
template <template <class, class> class Dot, int ROWS, class I, class A, class B, class Finish>
TF_INLINE void tf_vector_deep(const A& a, int rows, const B& b, I left, I columns, int shift,
                              I first, I last, Finish finish) {
  typedef tf_chunk<typename B::Element, 16 / sizeof(typename A::Element)> Chunk;
  typedef tf_sum<typename A::Element> Sum;
  const int team = 1 << shift, step = team * Chunk::SIZE, member = threadIdx.x & (team - 1);
  const I line = left + (int)(threadIdx.x >> shift);
  Dot<A, B> dots[ROWS] = {};
  #pragma unroll 1
  for (I k = first + member * Chunk::SIZE; k < last; k += 4 * step) {
    Chunk y[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) y[u] = tf_fetch<true, Chunk::SIZE>(b, line, k + u * step);
    #pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row > 0 && row >= rows) break;
      #pragma unroll
      for (int u = 0; u < 4; ++u) dots[row].add(tf_fetch<true>(a, row, k + u * step), y[u]);
    }
  }

  Sum sums[ROWS];
  #pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    sums[row] = dots[row].total(a, (I)row, b, line, member == 0 ? last - first : 0);
  }
  __shared__ Sum parts[ROWS][256];
  #pragma unroll 1
  for (int distance = min(team, 32) / 2; distance > 0; distance /= 2) {
    #pragma unroll
    for (int row = 0; row < ROWS; ++row) sums[row] += __shfl_xor_sync(~0u, sums[row], distance);
  }
  #pragma unroll
  for (int row = 0; row < ROWS; ++row) parts[row][threadIdx.x] = sums[row];
  __syncthreads();
  const int row = threadIdx.x >> (8 - shift), column = threadIdx.x & (255 >> shift);
  if (row >= rows || left + column >= columns) return;
  Sum total = 0;
  #pragma unroll 1
  for (int warp = 0; warp < team; warp += 32) total += parts[row][column * team + warp];
  finish(row, left + column, &total);
}

// For a matrix whose rows are contiguous. The block takes 8 loads of each, 32 rows at a time.
template <int ROWS, class I, class A, class B, class Finish>
TF_INLINE void tf_vector_wide(const A& a, int rows, const B& b, I left, I columns, I first, I last,
                              Finish finish) {
  typedef tf_chunk<typename B::Element, 16 / sizeof(typename A::Element)> Chunk;
  constexpr int WIDTH = 8 * Chunk::SIZE;
  const int down = threadIdx.x / 8, across = threadIdx.x % 8 * Chunk::SIZE;
  float sums[ROWS][Chunk::SIZE] = {};
  #pragma unroll 1
  for (I k = first + down; k < last; k += 4 * 32) {
    Chunk y[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) y[u] = tf_fetch<false, Chunk::SIZE>(b, left + across, k + u * 32);
    #pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row > 0 && row >= rows) break;
      #pragma unroll
      for (int u = 0; u < 4; ++u) {
        const float x = tf_element(a, row, k + u * 32);
        #pragma unroll
        for (int e = 0; e < Chunk::SIZE; ++e) sums[row][e] = fmaf(x, y[u][e], sums[row][e]);
      }
    }
  }

  __shared__ float parts[ROWS][32][WIDTH + 1];
  #pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    #pragma unroll
    for (int e = 0; e < Chunk::SIZE; ++e) parts[row][down][across + e] = sums[row][e];
  }
  __syncthreads();
  const int row = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH;
  if (row >= rows || left + column >= columns) return;
  float total = 0;
  #pragma unroll 8
  for (int part = 0; part < 32; ++part) total += parts[row][part][column];
  finish(row, left + column, &total);
}
