// Sorting. An entry is the rank of an element, which is a number that sorts as the element does, and
// then its position. No two entries of a line are equal, so any method is stable.
template <int RankBits> struct tf_entry {
  u64 bits;
  static TF_INLINE tf_entry of(u64 rank, i64 at) { return {rank << (64 - RankBits) | (u64)at}; }
  static TF_INLINE tf_entry last() { return {~0ull}; }
  TF_INLINE i64 position() const { return (i64)(bits & ~0ull >> RankBits); }
  TF_INLINE bool precedes(tf_entry other) const { return bits < other.bits; }
};
template <> struct alignas(16) tf_entry<64> {
  u64 rank, at;
  static TF_INLINE tf_entry of(u64 rank, i64 at) { return {rank, (u64)at}; }
  static TF_INLINE tf_entry last() { return {~0ull, ~0ull}; }
  TF_INLINE i64 position() const { return (i64)at; }
  TF_INLINE bool precedes(tf_entry other) const {
    return rank < other.rank || (rank == other.rank && at < other.at);
  }
};

// NaN comes last, and the two zeros are equal.
TF_INLINE u64 tf_float_rank(u64 bits, u64 sign, u64 infinity) {
  const u64 magnitude = bits & (sign - 1);
  return magnitude > infinity ? sign | (sign - 1) : bits & sign ? sign - magnitude : sign + magnitude;
}

// Batcher's bitonic sort of `used` entries, in segments of 2^segment_bits. It leaves the least
// 2^keep_bits of each segment in order at its start, and the rest in none. For that it sorts runs of
// only that length, and then keeps the lesser half of each pair of runs.
template <class Entry>
TF_INLINE void tf_bitonic(Entry* tile, u32 used, int segment_bits, int keep_bits) {
#pragma unroll 1
  for (int level = 1; level <= segment_bits; ++level) {
    // This merges two runs that start 2^(level - 1) apart into one of 2^run_bits.
    const int run_bits = tf_min(level, keep_bits);
    const bool drops = level > keep_bits;
#pragma unroll 1
    for (int gap_bits = run_bits - !drops; gap_bits >= 0; --gap_bits) {
      const bool is_first = gap_bits == run_bits - !drops;
      const int pair_bits = is_first ? gap_bits : run_bits - 1;
      const u32 gap = 1u << gap_bits;
      // The first comparisons run backwards through the second run.
      const u32 flip = is_first ? 1u << (level - 1) | (gap - 1) : gap;
      __syncthreads();
#pragma unroll 1
      for (u32 pair = threadIdx.x; pair < used >> level << pair_bits; pair += blockDim.x) {
        const u32 within = pair & ((1u << pair_bits) - 1);
        const u32 at = pair >> pair_bits << level | (within & (0 - gap)) << 1 | (within & (gap - 1));
        const Entry a = tile[at], b = tile[at ^ flip];
        if (b.precedes(a)) tile[at] = b, tile[at ^ flip] = a;
      }
    }
  }
  __syncthreads();
}

// Each line has `count` entries, in `segments` segments. A block takes one of those from each of
// `together` lines, and gives the least of each to `take(line, at, entry)`, one run after another.
template <class Entry, class Read, class Take>
TF_INLINE void tf_sort_tile(i64 lines, i64 count, u32 segments, u32 together, int segment_bits,
                            int keep_bits, Entry* tile, Read read, Take take) {
  const i64 first = (i64)(blockIdx.x / segments) * together, segment = blockIdx.x % segments;
  const u32 own = (u32)tf_min<i64>(together, lines - first);
#pragma unroll 2
  for (u32 slot = threadIdx.x; slot < own << segment_bits; slot += blockDim.x) {
    const i64 at = (segment << segment_bits) + (slot & ((1u << segment_bits) - 1));
    tile[slot] = at < count ? read(first + (slot >> segment_bits), at) : Entry::last();
  }
  tf_bitonic(tile, own << segment_bits, segment_bits, keep_bits);
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < own << keep_bits; slot += blockDim.x) {
    const u32 line = slot >> keep_bits, at = slot & ((1u << keep_bits) - 1);
    take(first + line, (segment << keep_bits) + at, tile[line << segment_bits | at]);
  }
}

// Each line has `count` entries, in sorted runs of 2^run_bits. This merges them in pairs, into `kept`
// entries in runs of 2^keep_bits. A thread makes `Items` of those, and finds by bisection how many of
// the ones before them come from each run.
template <int Items, class Entry, class Take>
TF_INLINE void tf_merge(i64 lines, i64 count, i64 kept, int run_bits, int keep_bits,
                        const Entry* entries, Take take) {
  const i64 number = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * Items;
  const i64 line = number / kept, first = number - line * kept;
  if (line >= lines) return;
  const i64 run = 1ll << run_bits, start = (first >> keep_bits) * 2 * run;
  const i64 before = first & ((1ll << keep_bits) - 1);
  const i64 lefts = tf_min(run, count - start), rights = tf_min(run, count - start - lefts);
  const Entry *left = entries + line * count + start, *right = left + lefts;
  i64 i = tf_max<i64>(0, before - rights);
  for (i64 most = tf_min(before, lefts); i < most;) {
    const i64 middle = (i + most) >> 1;
    if (left[middle].precedes(right[before - 1 - middle])) {
      i = middle + 1;
    } else {
      most = middle;
    }
  }
  i64 j = before - i;
  Entry a = i < lefts ? left[i] : Entry::last(), b = j < rights ? right[j] : Entry::last();
#pragma unroll 1
  for (int item = 0; item < Items; ++item) {
    if (a.precedes(b)) {
      take(line, first + item, a);
      a = ++i < lefts ? left[i] : Entry::last();
    } else {
      take(line, first + item, b);
      b = ++j < rights ? right[j] : Entry::last();
    }
  }
}
