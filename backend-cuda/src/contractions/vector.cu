// Products of at most ROWS rows with a matrix, which is read once and straight into registers.
// Blocks have 256 threads, and each thread keeps four loads of 16 bytes in flight. Both functions
// sum over the depths from `first` to `last`, and call `finish` with each sum.

// For a matrix whose columns are contiguous. A team of 2^shift threads, from 4 to 256, takes one.
template <int ROWS, class A, class B, class Finish>
TF_INLINE void tf_vector_deep(const A& a, int rows, const B& b, i64 left, i64 columns, int shift,
                              i64 first, i64 last, Finish finish) {
  typedef tf_chunk<typename B::Element> Chunk;
  const int team = 1 << shift, step = team * Chunk::SIZE;
  float sums[ROWS] = {};
  #pragma unroll 1
  for (i64 k = first + (threadIdx.x & (team - 1)) * Chunk::SIZE; k < last; k += 4 * step) {
    Chunk y[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) y[u] = tf_fetch<true>(b, left + (threadIdx.x >> shift), k + u * step);
    #pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row > 0 && row >= rows) break;
      #pragma unroll
      for (int u = 0; u < 4; ++u) {
        const Chunk x = tf_fetch<true>(a, row, k + u * step);
        #pragma unroll
        for (int e = 0; e < Chunk::SIZE; ++e) sums[row] = fmaf(x[e], y[u][e], sums[row]);
      }
    }
  }

  __shared__ float parts[ROWS][256];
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
  float total = 0;
  #pragma unroll 1
  for (int member = 0; member < team; member += 32) total += parts[row][column * team + member];
  finish(row, left + column, &total);
}

// For a matrix whose rows are contiguous. The block takes 128 bytes of each, 32 rows at a time.
template <int ROWS, class A, class B, class Finish>
TF_INLINE void tf_vector_wide(const A& a, int rows, const B& b, i64 left, i64 columns, i64 first,
                              i64 last, Finish finish) {
  typedef tf_chunk<typename B::Element> Chunk;
  constexpr int WIDTH = 8 * Chunk::SIZE;
  const int down = threadIdx.x / 8, across = threadIdx.x % 8 * Chunk::SIZE;
  float sums[ROWS][Chunk::SIZE] = {};
  #pragma unroll 1
  for (i64 k = first + down; k < last; k += 4 * 32) {
    Chunk y[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) y[u] = tf_fetch<false>(b, left + across, k + u * 32);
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
