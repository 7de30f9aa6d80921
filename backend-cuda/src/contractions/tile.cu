// Tiles of operands in shared memory, and the ways for a warp to multiply floats.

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
  template <int THREADS, class View, class I>
  TF_INLINE void fill(tf_copies& copies, const View& view, I line, I k) {
    if (DEEP == View::DEEP && view.chunked) return copy<THREADS, 16>(copies, view, line, k, 0);
    constexpr int GRAIN = DEEP == View::DEEP ? View::GRAIN : 1;
    #pragma unroll 1
    for (int e = 0; e < CHUNK; e += GRAIN) copy<THREADS, GRAIN * sizeof(T)>(copies, view, line, k, e);
  }

  // Copies BYTES from element e on, of each chunk of this thread.
  template <int THREADS, int BYTES, class View, class I>
  TF_INLINE void copy(tf_copies& copies, const View& view, I line, I k, int e) {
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
      if constexpr (BYTES < 4) {
        *(tf_pick<BYTES == 1, u8, u16>*)to = source.bits();
      } else if (source.inside || source.padding == 0) {
        tf_copy<BYTES>(copies, to, source.address, source.inside);
      } else {
        #pragma unroll
        for (int w = 0; w < BYTES / 4; ++w) ((u32*)to)[w] = source.padding;
      }
    }
  }
};

// Every kind of warp holds ROWS by COLUMNS sums of products of tiles A and B. A lane has M by N of
// them, at row(i) and column(j), and ACROSS neighbouring lanes have the same rows. `add` takes in
// STEP elements of the depth.

// Multiplies in f32 on the ordinary cores.
template <class A, class B, int ROWS, int COLUMNS> struct tf_fma_warp {
  static constexpr bool TENSOR = false, UNROLLED = false;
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

// c += a * b for a 16 x 8 tile of c and 32 bytes of the depth. On sm_75 that takes several smaller
// instructions. The first two arguments only give the types of the elements.
TF_INLINE void tf_mma(bf16, bf16, float* c, const u32* a, const u32* b) { tf_mma_bf16(c, a, b); }
TF_INLINE void tf_mma(float, float, float* c, const u32* a, const u32* b) { tf_mma_tf32(c, a, b); }
TF_INLINE void tf_mma(f16, f16, float* c, const u32* a, const u32* b) {
  if constexpr (TF_TURING) {
    tf_mma_f16_m16n8k8(c, a, b[0]);
    tf_mma_f16_m16n8k8(c, a + 2, b[1]);
  } else {
    tf_mma_f16(c, a, b);
  }
}
template <class A, class B> TF_INLINE void tf_mma(A, B, u32* c, const u32* a, const u32* b) {
  if constexpr (TF_TURING) {
    #pragma unroll
    for (int q = 0; q < 4; ++q) tf_mma_m8n8k16(A{}, B{}, c + q % 2 * 2, a[q], b[q / 2]);
  } else {
    tf_mma_m16n8k32(A{}, B{}, c, a, b);
  }
}

// Where the tensor cores want operands of type T, and leave sums. Lane 4g + t holds rows g and
// g + 8, and columns 2t and 2t + 1, of each 16 x 8 product.
template <class T, int ROWS, int COLUMNS> struct tf_fragments {
  static constexpr bool TENSOR = true, UNROLLED = true;
  static constexpr int STEP = 32 / sizeof(T), ACROSS = 4, M = ROWS / 8, N = COLUMNS / 4;

  static TF_INLINE int row(int i) { return i * 8 + threadIdx.x % 32 / 4; }
  static TF_INLINE int column(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

  // Reads lines by STEP, with a register for each quarter of 16 lines. A left operand wants the
  // quarters with the lines changing first. With the depth changing first they are two right
  // operands. An f32 is rounded to TF32.
  template <bool LEFT, int COUNT, class Tile>
  static TF_INLINE void read(u32 (&to)[COUNT], Tile& tile, int first, int k) {
    const int lane = threadIdx.x % 32;
    #pragma unroll
    for (int at = 0; at < COUNT; at += 4) {
      if constexpr (sizeof(T) <= 2) {
        static_assert(Tile::DEEP || sizeof(T) == 2);
        const int line = first + at * 4 + (LEFT ? lane / 8 % 2 : lane / 16) * 8;
        const int deeper = k + (LEFT ? lane / 16 : lane / 8 % 2) * (STEP / 2);
        const int r = lane % 8;
        const void* const run = Tile::DEEP ? tile.at(line + r, deeper) : tile.at(line, deeper + r);
        tf_load_matrices<!Tile::DEEP>(to + at, run);
      } else {
        #pragma unroll
        for (int q = 0; q < 4; ++q) {
          const int line = first + at * 4 + (LEFT ? q % 2 : q / 2) * 8 + lane / 4;
          const int deeper = k + (LEFT ? q / 2 : q % 2) * 4 + lane % 4;
          to[at + q] = tf_f32_to_tf32(tf_widen(*tile.at(line, deeper)));
        }
      }
    }
  }
};

// Multiplies on the tensor cores.
template <class A, class B, int ROWS, int COLUMNS>
struct tf_mma_warp : tf_fragments<typename A::Element, ROWS, COLUMNS> {
  typedef typename A::Element Left;
  // Weights in a half type are widened to meet an f32.
  typedef tf_pick<sizeof(Left) == 4, float, typename B::Element> Right;
  static constexpr int M = ROWS / 8, N = COLUMNS / 4;
  tf_sum<Left> sums[M][N];

  // As `add`, with the operands in registers.
  TF_INLINE void add_fragments(const u32 (&x)[2 * M], const u32 (&y)[N]) {
    #pragma unroll
    for (int j = 0; j < N; j += 2) {
      #pragma unroll
      for (int i = 0; i < M; i += 2) {
        tf_sum<Left> c[4] = {sums[i][j], sums[i][j + 1], sums[i + 1][j], sums[i + 1][j + 1]};
        tf_mma(Left{}, Right{}, c, x + 2 * i, y + j);
        sums[i][j] = c[0], sums[i][j + 1] = c[1], sums[i + 1][j] = c[2], sums[i + 1][j + 1] = c[3];
      }
    }
  }

  TF_INLINE void add(A& a, int top, B& b, int left, int k) {
    u32 x[2 * M], y[N];
    this->template read<true>(x, a, top, k);
    this->template read<false>(y, b, left, k);
    add_fragments(x, y);
  }
};

// Adds COUNT elements of the depth to a warp's sums. Where a step is hundreds of instructions,
// unrolling would cost much compile time and many registers for little.
template <int COUNT, class Warp, class A, class B>
TF_INLINE void tf_multiply(Warp& warp, A& a, int top, B& b, int left, int first) {
  #pragma unroll(Warp::UNROLLED ? COUNT / Warp::STEP : 1)
  for (int k = 0; k < COUNT; k += Warp::STEP) warp.add(a, top, b, left, first + k);
}
