// A block's tile of a matrix product.
//
// The tile is ROWS by COLUMNS, of which a warp takes WARP_ROWS by 32. SLICES such sets of warps
// share out each stage of DEPTH elements, which keeps a multiprocessor busy on a small tile.
// STAGES - 1 stages are being copied while one is multiplied.
template <template <class, class, int, int> class Arithmetic, class Sum, class I, int ROWS,
          int COLUMNS, int DEPTH, int WARP_ROWS, int SLICES, int STAGES, int SHARED_BYTES>
struct tf_tiled {
  static constexpr int DOWN = ROWS / WARP_ROWS, ACROSS = COLUMNS / 32;
  static constexpr int THREADS = DOWN * ACROSS * SLICES * 32;
  typedef Sum Sums[SLICES][ROWS][COLUMNS + 4];

  // Sums over the depths from `first` to `last`, and leaves the result in shared memory.
  template <class A, class B>
  static TF_INLINE void multiply(const A& a, I top, const B& b, I left, I first, I last) {
    typedef typename A::template Tile<ROWS, DEPTH> TileA;
    typedef typename B::template Tile<COLUMNS, DEPTH> TileB;
    struct Stage {
      TileA a;
      TileB b;
    };
    static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(Sums) <= SHARED_BYTES);
    TF_DYNAMIC_SHARED(shared);
    Stage* const stages = (Stage*)shared;
    const int index = threadIdx.x / 32, slice = SLICES > 1 ? index / (DOWN * ACROSS) : 0;
    const int row = index / ACROSS % DOWN * WARP_ROWS, column = index % ACROSS * 32;
    Arithmetic<TileA, TileB, WARP_ROWS, 32> warp = {};
    tf_copies copies;

    // The first turns only copy, so that the code for copying is compiled once.
    constexpr int LEAD = (STAGES - 1) * DEPTH, SLICE = DEPTH / SLICES;
    int at = 0;
    #pragma unroll 1
    for (I k = first; k < last + LEAD; k += DEPTH) {
      tf_await<STAGES - 2>(copies);
      __syncthreads();
      if (k < last) {
        stages[at].a.template fill<THREADS>(copies, a, top, k);
        stages[at].b.template fill<THREADS>(copies, b, left, k);
      }
      tf_commit(copies);
      at = at + 1 == STAGES ? 0 : at + 1;
      if (k >= first + LEAD) {
        tf_multiply<SLICE>(warp, stages[at].a, row, stages[at].b, column, slice * SLICE);
      }
    }
    if constexpr (tf_is_integer<Sum>) {
      tf_centre(warp, a, top + row, b, left + column, slice == 0 ? last - first : 0);
    }

    __syncthreads();
    Sums& sums = *(Sums*)shared;
    #pragma unroll
    for (int i = 0; i < warp.M; ++i) {
      Sum* const to = &sums[slice][row + warp.row(i)][column];
      #pragma unroll
      for (int j = 0; j < warp.N; ++j) to[warp.column(j)] = warp.sums[i][j];
    }
    __syncthreads();
  }

  // Calls `finish` with each LANES neighbouring sums of a row. Coming from shared memory, they can
  // go through one copy of the epilogue, with the threads in the order of the output: along a row,
  // or along a column if TURNED.
  template <int LANES, bool TURNED, int UNROLL, class Finish>
  static TF_INLINE void drain(I top, I rows, I left, I columns, Finish finish) {
    TF_DYNAMIC_SHARED(shared);
    const Sums& sums = *(const Sums*)shared;
    constexpr int FAST = TURNED ? ROWS : COLUMNS / LANES;
    const int height = min(rows - top, (I)ROWS), width = min(columns - left, (I)COLUMNS);
    const int fast = threadIdx.x % FAST * LANES;
    if (fast >= (TURNED ? height : width)) return;
    #pragma unroll(UNROLL)
    for (int slow = threadIdx.x / FAST; slow < (TURNED ? width : height); slow += THREADS / FAST) {
      const int row = TURNED ? fast : slow, column = TURNED ? slow : fast;
      auto total = tf_load<LANES>(&sums[0][row][column]);
      #pragma unroll
      for (int slice = 1; slice < SLICES; ++slice) {
        const auto part = tf_load<LANES>(&sums[slice][row][column]);
        #pragma unroll
        for (int lane = 0; lane < LANES; ++lane) total.lane[lane] += part.lane[lane];
      }
      finish(top + row, left + column, total.lane);
    }
  }
};
