// Reductions within a block.
template <class T> TF_INLINE u64 tf_to_bits(T value) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof(T));
  return bits;
}
template <class T> TF_INLINE T tf_from_bits(u64 bits) {
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T> TF_INLINE T tf_exchange(T value, int lanes) {
  const u64 bits = tf_to_bits(value);
  u64 other = __shfl_xor_sync(0xffffffffu, (u32)bits, lanes);
  if (sizeof(T) == 8) other |= (u64)__shfl_xor_sync(0xffffffffu, (u32)(bits >> 32), lanes) << 32;
  return tf_from_bits<T>(other);
}

// Combines the values of the threads whose numbers differ only in the `bits` bits from bit `low`,
// and gives each the result. The whole block must call it. `slots` has one for each thread.
template <class T, class Combine>
TF_INLINE T tf_reduce(T value, int low, int bits, u64* slots, Combine combine) {
  const u32 team = ((1u << bits) - 1) << low;
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    if (team & lanes) value = combine(value, tf_exchange(value, lanes));
  }
  const u32 warps = team & ~31u;
  if (warps == 0) return value;
  __syncthreads();
  slots[threadIdx.x] = tf_to_bits(value);
  __syncthreads();
  const u32 first = threadIdx.x & ~warps, step = warps & (0 - warps);
  value = tf_from_bits<T>(slots[first]);
#pragma unroll 1
  for (u32 warp = step; warp <= warps; warp += step) {
    value = combine(value, tf_from_bits<T>(slots[first + warp]));
  }
  return value;
}
