// Attention with an online softmax: the scores never reach global memory.
//
// The lines of `query` and `key` are queries and keys. Those of `value` are its columns, and its
// depth is the keys. `score` scales the product of a query and a key, and adds their mask. It is
// given the row's total, for `tf_screen`.

#define TF_MINUS_INFINITY __uint_as_float(0xff800000u)

// One element of the output, over some of the keys.
struct tf_partial {
  // The largest score.
  float most;
  // The sums of exp(score - most), and of that times the value.
  float total, value;
};

// What to subtract from scores whose largest is `most`. While all are -inf, they weigh 0, not NaN.
TF_INLINE float tf_base(float most) { return most == TF_MINUS_INFINITY ? 0.0f : most; }

// Divides the values of a row by its total. That is 0 if every key is masked or there is none, and
// NaN if a score is NaN or +inf. Either way all the weights of a softmax are NaN.
struct tf_normalizer {
  float factor;

  TF_INLINE tf_normalizer(float total, bool zero_nan)
      : factor(zero_nan && !(total > 0) ? 0.0f : 1 / total) {}
  TF_INLINE float operator()(float value) const { return value * factor; }
};

// Where NaN weights count as 0, a score of NaN or +inf spoils only the total. The row's sums then
// stay finite if its values are, so that 0 times them is what weights of 0 give.
TF_INLINE float tf_screen(float score, float& total) {
  if (score < -TF_MINUS_INFINITY) return score;
  total = __uint_as_float(0x7fffffffu);
  return TF_MINUS_INFINITY;
}

// Combines `count` records of {most, total, values..} at one column.
TF_INLINE tf_partial tf_merge(const float* records, int count, int pitch, int column) {
  tf_partial all = {TF_MINUS_INFINITY, 0, 0};
  #pragma unroll 4
  for (int i = 0; i < count; ++i) all.most = fmaxf(all.most, records[i * pitch]);
  #pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const float weight = __expf(records[i * pitch] - tf_base(all.most));
    all.total = fmaf(weight, records[i * pitch + 1], all.total);
    all.value = fmaf(weight, records[i * pitch + 2 + column], all.value);
  }
  return all;
}

TF_INLINE u32 tf_pair(f16, float low, float high) {
  return tf_f32_to_f16(low) | (u32)tf_f32_to_f16(high) << 16;
}
TF_INLINE u32 tf_pair(bf16, float low, float high) {
  return tf_f32_to_bf16(low) | (u32)tf_f32_to_bf16(high) << 16;
}

// The bits of the largest magnitude in this thread's share of LINES by DEPTH elements. Bits are in
// the order of magnitudes, with NaN after infinity.
template <int THREADS, int LINES, int DEPTH, class View, class I>
TF_INLINE u32 tf_largest(const View& view, I line, I k) {
  constexpr int SIZE = 16 / sizeof(typename View::Element), ACROSS = (View::DEEP ? DEPTH : LINES) / SIZE;
  u32 largest = 0;
  #pragma unroll 2
  for (u32 at = threadIdx.x; at < LINES * DEPTH / SIZE; at += THREADS) {
    const int run = at / ACROSS, along = at % ACROSS * SIZE;
    const auto chunk = tf_fetch<View::DEEP>(view, line + (View::DEEP ? run : along), k + (View::DEEP ? along : run));
    #pragma unroll
    for (int e = 0; e < SIZE; ++e) largest = max(largest, __float_as_uint(chunk[e]) & 0x7fffffffu);
  }
  return largest;
}

// The largest of the block's magnitudes. A barrier must come between two calls.
template <int WARPS> TF_INLINE float tf_largest_of_block(u32 largest) {
  __shared__ u32 of_warps[WARPS];
  #pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  #pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) largest = max(largest, of_warps[warp]);
  return __uint_as_float(largest);
}

// Whether a key weighs exactly 0, if its scaled product is at most `bound` and its row has had a
// score of `most`. The exponential of -128 is far below the least f32.
TF_INLINE bool tf_weighs_nothing(float mask, float bound, float most) {
  return mask == TF_MINUS_INFINITY || mask + bound - most < -128;
}

// A block's queries from `top` on, 16 to a warp, against KEYS keys at a time, for WIDTH columns of the
// output from `left` on. DEPTH and WIDTH are rounded up. The values are copied while the scores are
// computed, and the next keys while the values are summed.
//
// If MASKED, `mask` gives what `score` adds to a product once it has multiplied that by `scale`.
template <template <class, class, int, int> class Arithmetic, int WARPS, int KEYS, int DEPTH,
          int WIDTH, int SHARED_BYTES, bool MASKED, class I, class Q, class K, class V, class Mask,
          class Score, class Finish>
TF_INLINE void tf_attend_tiled(const Q& query, const K& key, const V& value, Mask mask, float scale,
                               Score score, I top, I queries, I keys, I left, int width,
                               bool zero_nan, Finish finish) {
  typedef typename Q::Element T;
  typedef tf_tile<T, WARPS * 16, DEPTH, true> Queries;
  // A lane has too few of 16 keys to read them four at a time.
  typedef tf_tile<T, KEYS, DEPTH, K::DEEP || KEYS == 16> Keys;
  typedef tf_tile<T, WIDTH, KEYS, V::DEEP> Values;
  typedef Arithmetic<Queries, Keys, 16, KEYS> Scores;
  // A half product leaves the tensor cores in the layout in which they take a left operand.
  // Otherwise the weights change lanes through shared memory.
  constexpr bool DIRECT = Scores::TENSOR && sizeof(T) == 2;
  typedef tf_tile<float, WARPS * 16, KEYS, true> Weights;
  struct Tiles {
    Queries queries;
    Keys keys;
    Values values;
  };
  static_assert(sizeof(Tiles) + (DIRECT ? 0 : sizeof(Weights)) <= SHARED_BYTES);
  TF_DYNAMIC_SHARED(shared);
  Tiles& tiles = *(Tiles*)shared;
  constexpr int THREADS = WARPS * 32, M = Scores::M;
  const int row = threadIdx.x / 32 * 16;
  Arithmetic<tf_pick<DIRECT, Queries, Weights>, Values, 16, WIDTH> output = {};
  float most[M], total[M] = {};
  #pragma unroll
  for (int i = 0; i < M; ++i) most[i] = TF_MINUS_INFINITY;

  // Rows past the end repeat the last one's mask, and are never stored.
  const auto mask_row = [&](int i) { return min(top + row + Scores::row(i), queries - 1); };

  // Finds the next tile of keys that can change the result. One that the mask hides cannot, unless it
  // has a NaN or an infinity, which a weight of 0 does not remove, or products that outweigh the mask.
  // So such a tile is still read, but nothing is multiplied.
  float largest_query = 0;
  if constexpr (MASKED) {
    largest_query = tf_largest_of_block<WARPS>(tf_largest<THREADS, WARPS * 16, DEPTH>(query, top, (I)0));
  }
  const auto next_visible = [&](I first) {
    #pragma unroll 1
    for (; MASKED && first < keys; first += KEYS) {
      const auto hides = [&](int i, int j, float bound) {
        return tf_weighs_nothing(mask(mask_row(i), min(first + Scores::column(j), keys - 1)), bound, most[i]);
      };
      // One element for each thread shows most visible tiles to be so.
      if (!__syncthreads_and(hides(M - 1, 0, 0))) break;
      const bool has_finite_values = tf_largest<THREADS, WIDTH, KEYS>(value, left, first) < 0x7f800000u;
      const float largest_key = tf_largest_of_block<WARPS>(tf_largest<THREADS, KEYS, DEPTH>(key, first, (I)0));
      // The 2 leaves room for rounding.
      const float bound = largest_query * largest_key * (2 * DEPTH) * fabsf(scale);
      bool is_hidden = has_finite_values && bound < -TF_MINUS_INFINITY;
      #pragma unroll 2
      for (int j = 0; j < Scores::N; ++j) {
        #pragma unroll
        for (int i = 0; i < M; ++i) is_hidden &= hides(i, j, bound);
      }
      if (!__syncthreads_and(is_hidden)) break;
    }
    return first;
  };

  tf_copies copies;
  I next = next_visible(0);
  if (next < keys) {
    tiles.queries.template fill<THREADS>(copies, query, top, (I)0);
    tiles.keys.template fill<THREADS>(copies, key, next, (I)0);
    tf_commit(copies);
  }
  #pragma unroll 1
  while (next < keys) {
    const I first = next;
    tf_await<0>(copies);
    __syncthreads();
    tiles.values.template fill<THREADS>(copies, value, left, first);
    tf_commit(copies);
    Scores scores = {};
    tf_multiply<DEPTH>(scores, tiles.queries, row, tiles.keys, 0, 0);

    const int count = min(keys - first, (I)KEYS);
    #pragma unroll
    for (int i = 0; i < M; ++i) {
      const I at = mask_row(i);
      float highest = most[i];
      #pragma unroll
      for (int j = 0; j < scores.N; ++j) {
        const int column = scores.column(j);
        float& x = scores.sums[i][j];
        x = column < count ? score(x, at, first + column, total[i]) : TF_MINUS_INFINITY;
        highest = fmaxf(highest, x);
      }
      #pragma unroll
      for (int distance = 1; distance < scores.ACROSS; distance *= 2) {
        highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
      }
      const float base = tf_base(highest), decay = __expf(most[i] - base);
      most[i] = highest;
      total[i] *= decay;
      #pragma unroll
      for (int j = 0; j < scores.N; ++j) {
        total[i] += scores.sums[i][j] = __expf(scores.sums[i][j] - base);
      }
      #pragma unroll
      for (int j = 0; j < output.N; ++j) output.sums[i][j] *= decay;
    }

    Weights* const weights = (Weights*)(shared + sizeof(Tiles));
    if constexpr (!DIRECT) {
      #pragma unroll
      for (int i = 0; i < M; ++i) {
        #pragma unroll
        for (int j = 0; j < scores.N; ++j) {
          *weights->at(row + scores.row(i), scores.column(j)) = scores.sums[i][j];
        }
      }
    }
    next = next_visible(first + KEYS);
    tf_await<0>(copies);
    __syncthreads();
    if (next < keys) tiles.keys.template fill<THREADS>(copies, key, next, (I)0);
    tf_commit(copies);
    if constexpr (DIRECT) {
      #pragma unroll
      for (int j = 0; j < scores.N; j += 4) {
        u32 x[4], y[WIDTH / 4];
        #pragma unroll
        for (int q = 0; q < 4; ++q) {
          const float* const pair = &scores.sums[q % 2][j + q / 2 * 2];
          x[q] = tf_pair(T{}, pair[0], pair[1]);
        }
        output.template read<false>(y, tiles.values, 0, j * 4);
        output.add_fragments(x, y);
      }
    } else {
      tf_multiply<KEYS>(output, *weights, row, tiles.values, 0, 0);
    }
  }

  #pragma unroll
  for (int i = 0; i < M; ++i) {
    #pragma unroll
    for (int distance = 1; distance < output.ACROSS; distance *= 2) {
      total[i] += __shfl_xor_sync(~0u, total[i], distance);
    }
    const I at = top + row + output.row(i);
    const tf_normalizer normalize(total[i], zero_nan);
    #pragma unroll
    for (int j = 0; j < output.N; ++j) {
      const int column = left + output.column(j);
      if (at < queries && column < width) finish(at, column, normalize(output.sums[i][j]));
    }
  }
}

// One query against the keys from `first` to `last`, on a block of 256 threads. TEAM lanes share a
// key, SIZE elements to each, and every team keeps a softmax of its own until the end.
template <int TEAM, int SIZE, class I, class Q, class K, class V, class Score, class Finish>
TF_INLINE void tf_attend_single(const Q& query, const K& key, const V& value, Score score, I row,
                                I first, I last, int width, Finish finish) {
  typedef tf_chunk<typename Q::Element, SIZE> Chunk;
  constexpr int TEAMS = 256 / TEAM, PITCH = 2 + TEAM * SIZE;
  const int team = threadIdx.x / TEAM, along = threadIdx.x % TEAM * SIZE;
  const Chunk q = tf_fetch<true, SIZE>(query, row, along);
  float most = TF_MINUS_INFINITY, total = 0, output[SIZE] = {};
  #pragma unroll 1
  for (; first < last; first += 4 * TEAMS) {
    Chunk k[4], v[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) {
      k[u] = tf_fetch<true, SIZE>(key, first + u * TEAMS + team, along);
      v[u] = tf_fetch<false, SIZE>(value, along, first + u * TEAMS + team);
    }
    float scores[4], highest = most;
    #pragma unroll
    for (int u = 0; u < 4; ++u) {
      float product = 0;
      #pragma unroll
      for (int e = 0; e < SIZE; ++e) product = fmaf(q[e], k[u][e], product);
      #pragma unroll
      for (int distance = 1; distance < TEAM; distance *= 2) {
        product += __shfl_xor_sync(~0u, product, distance);
      }
      const I at = first + u * TEAMS + team;
      scores[u] = at < last ? score(product, row, at, total) : TF_MINUS_INFINITY;
      highest = fmaxf(highest, scores[u]);
    }
    const float base = tf_base(highest), decay = __expf(most - base);
    most = highest;
    total *= decay;
    #pragma unroll
    for (int e = 0; e < SIZE; ++e) output[e] *= decay;
    #pragma unroll
    for (int u = 0; u < 4; ++u) {
      const float weight = __expf(scores[u] - base);
      total += weight;
      #pragma unroll
      for (int e = 0; e < SIZE; ++e) output[e] = fmaf(weight, v[u][e], output[e]);
    }
  }

  __shared__ float records[TEAMS * PITCH];
  float* const record = records + team * PITCH;
  if (along == 0) record[0] = most, record[1] = total;
  #pragma unroll
  for (int e = 0; e < SIZE; ++e) record[2 + along + e] = output[e];
  __syncthreads();
  if (threadIdx.x < width) finish(threadIdx.x, tf_merge(records, TEAMS, PITCH, threadIdx.x));
}
