// Running totals. `combine` takes the earlier operand first.
template <class T> struct tf_totals { T before, all; };

// Combines the values of a team, as `tf_reduce` does, and also those of the members before this one.
template <class T, class Combine>
TF_INLINE tf_totals<T> tf_team_totals(T value, T none, int low, int bits, T* slots, Combine combine) {
  const u32 team = ((1u << bits) - 1) << low;
  T before = none;
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    if (!(team & lanes)) continue;
    const T other = tf_exchange(value, lanes);
    const bool is_later = threadIdx.x & lanes;
    if (is_later) before = combine(other, before);
    value = combine(is_later ? other : value, is_later ? value : other);
  }
  const u32 warps = team & ~31u;
  if (warps == 0) return {before, value};
  __syncthreads();
  slots[threadIdx.x] = value;
  __syncthreads();
  const u32 first = threadIdx.x & ~warps, step = warps & (0 - warps);
  T all = none;
#pragma unroll 1
  for (u32 warp = 0; warp <= warps; warp += step) {
    if (first + warp == threadIdx.x) before = combine(all, before);
    all = combine(all, slots[first + warp]);
  }
  return {before, all};
}

// A team of threads, whose numbers differ in `team_bits` bits from bit `low`, goes along one part of
// a line. On each trip a member takes `Items` neighbouring elements. If a line has several parts, a
// first launch `only_adds` up each, and the second starts each from the totals of those before it.
//
// `take(line, at, element, total, all)` gets each running total, and if `NeedsAll` the line's last.
template <int Items, bool NeedsAll, class T, class Read, class Combine, class Take>
TF_INLINE void tf_scan(i64 lines, i64 length, int low, int team_bits, int part_bits, bool only_adds,
                       T none, T* slots, T* scratch, Read read, Combine combine, Take take) {
  const u32 members = 1u << team_bits, member = threadIdx.x >> low & (members - 1);
  const u32 team = threadIdx.x >> (low + team_bits) << low | (threadIdx.x & ((1u << low) - 1));
  const i64 line = (i64)blockIdx.x * (blockDim.x >> team_bits) + team;
  // A team past the last line has no elements, but joins every shuffle.
  const bool live = line < lines;
  const i64 trips = (((length - 1) / Items) >> (team_bits + part_bits)) + 1;
  const i64 span = trips * Items * members, start = blockIdx.y * span;
  const i64 end = live ? tf_min(start + span, length) : 0;
  const auto share = [&](T value) {
    return tf_team_totals(value, none, low, team_bits, slots, combine);
  };

  T carry = none, all = none;
  if (only_adds || (NeedsAll && part_bits == 0)) {
#pragma unroll 4
    for (i64 at = start + member; at < end; at += members) all = combine(all, read(line, at));
  } else if (part_bits > 0 && live) {
#pragma unroll 1
    for (u32 part = member; part < 1u << part_bits; part += members) {
      const T total = scratch[(line << part_bits) + part];
      if (part < blockIdx.y) carry = combine(carry, total);
      all = combine(all, total);
    }
  }
  if (only_adds || NeedsAll) all = share(all).all;
  if (only_adds) {
    if (live && member == 0) scratch[(line << part_bits) + blockIdx.y] = all;
    return;
  }
  if (part_bits > 0) carry = share(carry).all;

#pragma unroll 1
  for (i64 trip = 0; trip < trips; ++trip) {
    const i64 first = start + (trip * members + member) * Items;
    T elements[Items], own = none;
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      elements[item] = first + item < end ? read(line, first + item) : none;
      own = combine(own, elements[item]);
    }
    const tf_totals<T> totals = share(own);
    T total = combine(carry, totals.before);
    carry = combine(carry, totals.all);
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      total = combine(total, elements[item]);
      if (first + item < end) take(line, first + item, elements[item], total, all);
    }
  }
}
