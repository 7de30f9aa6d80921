// Tiles of operands in shared memory, and the two ways for a warp to multiply them.

// LINES by DEPTH elements, in the direction that they have in global memory, so that copies need
// no registers. The padding spreads the reads of a warp over all banks.
template <class T, int LINES, int DEPTH, bool IS_DEEP> struct alignas(16) tf_tile {
  typedef T Element;
  static constexpr bool DEEP = IS_DEEP;
  static constexpr int CHUNK = 16 / sizeof(T);
  static constexpr int RUN = DEEP ? DEPTH : LINES, RUNS = DEEP ? LINES : DEPTH;
  static constexpr int PITCH = RUN + (DEEP ? CHUNK : 8);
  T elements[RUNS * PITCH];

  TF_INLINE T* at(int line, int k) { return elements + (DEEP ? line * PITCH + k : k * PITCH + line); }

  // Starts to copy the part of a view that begins at a line and a depth.
  template <int THREADS, class View>
  TF_INLINE void fill(tf_copies& copies, const View& view, i64 line, i64 k) {
    if (DEEP == View::DEEP && view.chunked) return copy<THREADS, 16>(copies, view, line, k, 0);
    #pragma unroll 1
    for (int e = 0; e < CHUNK; ++e) copy<THREADS, sizeof(T)>(copies, view, line, k, e);
  }

  // Copies BYTES from element e on, of each chunk of this thread.
  template <int THREADS, int BYTES, class View>
  TF_INLINE void copy(tf_copies& copies, const View& view, i64 line, i64 k, int e) {
    constexpr u32 ACROSS = RUN / CHUNK, CHUNKS = RUNS * ACROSS;
    constexpr bool EVEN = THREADS % ACROSS == 0;
    #pragma unroll
    for (u32 first = 0; first < CHUNKS; first += THREADS) {
      const u32 chunk = first + threadIdx.x;
      if (first + THREADS > CHUNKS && chunk >= CHUNKS) break;
      // Spelled so that the compiler sees what the chunks of one thread have in common.
      const int run = EVEN ? first / ACROSS + threadIdx.x / ACROSS : chunk / ACROSS;
      const int along = (EVEN ? threadIdx.x : chunk) % ACROSS * CHUNK + e;
      const auto source = DEEP ? view.at(line + run, k + along) : view.at(line + along, k + run);
      T* const to = elements + run * PITCH + along;
      if constexpr (BYTES >= 4) tf_copy<BYTES>(copies, to, source.address, source.inside);
      else to->bits = source.inside ? source.address->bits : 0;
    }
  }
};

// Both kinds of warp hold ROWS by COLUMNS sums of products of tiles A and B. A lane has M by N of
// them, at row(i) and column(j), and ACROSS neighbouring lanes have the same rows. `add` takes in
// STEP elements of the depth.

// Multiplies in f32 on the ordinary cores.
template <class A, class B, int ROWS, int COLUMNS> struct tf_fma_warp {
  static constexpr bool TENSOR = false;
  static constexpr int STEP = 4, ACROSS = ROWS >= 32 ? 4 : 8, DOWN = 32 / ACROSS;
  static constexpr int M = ROWS / DOWN, N = COLUMNS / ACROSS;
  float sums[M][N];

  // A lane's lines are those that it can read four elements at a time without bank conflicts.
  template <class Tile, int LANES> static TF_INLINE int line(int lane, int i) {
    return Tile::DEEP ? i * LANES + lane : (i / 4 * LANES + lane) * 4 + i % 4;
  }
  static TF_INLINE int row(int i) { return line<A, DOWN>(threadIdx.x % 32 / ACROSS, i); }
  static TF_INLINE int column(int j) { return line<B, ACROSS>(threadIdx.x % ACROSS, j); }

  template <int LANES, int COUNT, class Tile>
  static TF_INLINE void read(float (&to)[COUNT][4], Tile& tile, int first, int lane, int k) {
    #pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int at = first + line<Tile, LANES>(lane, Tile::DEEP ? i : i & ~3);
      const auto four = tf_load<4>(tile.at(at, Tile::DEEP ? k : k + i % 4));
      #pragma unroll
      for (int e = 0; e < 4; ++e) {
        (Tile::DEEP ? to[i][e] : to[(i & ~3) + e][i % 4]) = tf_widen(four.lane[e]);
      }
    }
  }

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    float x[M][4], y[N][4];
    read<DOWN>(x, a, top, threadIdx.x % 32 / ACROSS, k);
    read<ACROSS>(y, b, left, threadIdx.x % ACROSS, k);
    #pragma unroll
    for (int i = 0; i < M; ++i) {
      #pragma unroll
      for (int j = 0; j < N; ++j) {
        const float half = fmaf(x[i][1], y[j][1], fmaf(x[i][0], y[j][0], sums[i][j]));
        sums[i][j] = fmaf(x[i][3], y[j][3], fmaf(x[i][2], y[j][2], half));
      }
    }
  }
};

TF_INLINE void tf_mma(f16, float* c, const u32* a, const u32* b) { tf_mma_f16(c, a, b); }
TF_INLINE void tf_mma(bf16, float* c, const u32* a, const u32* b) { tf_mma_bf16(c, a, b); }
TF_INLINE void tf_mma(float, float* c, const u32* a, const u32* b) { tf_mma_tf32(c, a, b); }

// Multiplies on the tensor cores, with f32 rounded to TF32. Lane 4g + t holds rows g and g + 8, and
// columns 2t and 2t + 1, of each 16 x 8 product.
template <class A, class B, int ROWS, int COLUMNS> struct tf_mma_warp {
  typedef typename B::Element T;
  static constexpr bool TENSOR = true;
  static constexpr int STEP = 32 / sizeof(T), ACROSS = 4, M = ROWS / 8, N = COLUMNS / 4;
  float sums[M][N];

  static TF_INLINE int row(int i) { return i * 8 + threadIdx.x % 32 / 4; }
  static TF_INLINE int column(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

  // Reads 16 lines by STEP, a register for each quarter. A left operand wants the quarters with the
  // lines changing first. With the depth changing first they are two right operands.
  template <bool LEFT, class Tile> static TF_INLINE void read(u32* to, Tile& tile, int line, int k) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
      line += (LEFT ? lane / 8 % 2 : lane / 16) * 8;
      k += (LEFT ? lane / 16 : lane / 8 % 2) * 8;
      const T* const run = Tile::DEEP ? tile.at(line + lane % 8, k) : tile.at(line, k + lane % 8);
      tf_load_matrices<!Tile::DEEP>(to, run);
    } else {
      #pragma unroll
      for (int q = 0; q < 4; ++q) {
        const int down = (LEFT ? q % 2 : q / 2) * 8, deeper = (LEFT ? q / 2 : q % 2) * 4;
        to[q] = tf_f32_to_tf32(*tile.at(line + down + lane / 4, k + deeper + lane % 4));
      }
    }
  }

  // As `add`, with the left operand in registers.
  TF_INLINE void add_fragments(const u32 (&x)[M / 2][4], B& b, int left, int k) {
    u32 y[N];
    #pragma unroll
    for (int j = 0; j < N; j += 4) read<false>(y + j, b, left + j * 4, k);
    #pragma unroll
    for (int j = 0; j < N; j += 2) {
      #pragma unroll
      for (int i = 0; i < M; i += 2) {
        float c[4] = {sums[i][j], sums[i][j + 1], sums[i + 1][j], sums[i + 1][j + 1]};
        tf_mma(T{}, c, x[i / 2], y + j);
        sums[i][j] = c[0], sums[i][j + 1] = c[1], sums[i + 1][j] = c[2], sums[i + 1][j + 1] = c[3];
      }
    }
  }

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    u32 x[M / 2][4];
    #pragma unroll
    for (int i = 0; i < M / 2; ++i) read<true>(x[i], a, top + i * 16, k);
    add_fragments(x, b, left, k);
  }
};

// Adds COUNT elements of the depth to a warp's sums. A step of FMAs is hundreds of instructions,
// so unrolling those would cost much compile time for little.
template <int COUNT, class Warp, class A, class B>
TF_INLINE void tf_multiply(Warp& warp, A& a, int top, B& b, int left, int first) {
  #pragma unroll(Warp::TENSOR ? COUNT / Warp::STEP : 1)
  for (int k = 0; k < COUNT; k += Warp::STEP) warp.add(a, top, b, left, first + k);
}
