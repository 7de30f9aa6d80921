// Types and scalar functions for tenfuse's kernels. No header is needed.
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define TF_INLINE __device__ __forceinline__

// What only a GPU can do. The simulator has a host twin of each.
#ifdef __CUDACC_RTC__
#define TF_DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]

TF_INLINE float tf_f16_to_f32(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

TF_INLINE unsigned short tf_f32_to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

TF_INLINE unsigned short tf_f32_to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#endif

// Half types exist only in memory.
template <class T> TF_INLINE T tf_widen(T x) { return x; }
TF_INLINE float tf_widen(f16 x) { return tf_f16_to_f32(x.bits); }
TF_INLINE float tf_widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
TF_INLINE f16 tf_f16(float x) { return f16{tf_f32_to_f16(x)}; }
TF_INLINE bf16 tf_bf16(float x) { return bf16{tf_f32_to_bf16(x)}; }

// N neighbouring elements, moved in accesses of up to 16 bytes and aligned to one access.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) tf_vector {
  T lane[N];
};
template <int N, class T> TF_INLINE tf_vector<T, N> tf_load(const T* from) {
  return *(const tf_vector<T, N>*)from;
}
template <int N, class T> TF_INLINE void tf_store(T* to, const tf_vector<T, N>& value) {
  *(tf_vector<T, N>*)to = value;
}

// Integers wrap, so they compute unsigned. The compiler drops the bits that are not needed.
template <class T> TF_INLINE T tf_neg(T a) { return (T)(0 - (u64)a); }
template <class T> TF_INLINE T tf_abs(T a) { return a > 0 ? a : tf_neg(a); }
template <class T> TF_INLINE T tf_add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> TF_INLINE T tf_sub(T a, T b) { return (T)((u64)a - (u64)b); }
template <class T> TF_INLINE T tf_mul(T a, T b) { return (T)((u64)a * (u64)b); }
template <class T> TF_INLINE bool tf_is_minus_one(T a) { return a == (T)-1 && !(a > 0); }
template <class T> TF_INLINE T tf_div(T a, T b) {
  return b == 0 ? (T)0 : tf_is_minus_one(b) ? tf_neg(a) : (T)(a / b);
}
template <class T> TF_INLINE T tf_rem(T a, T b) {
  return b == 0 || tf_is_minus_one(b) ? (T)0 : (T)(a % b);
}
template <class T> TF_INLINE T tf_pow(T base, T exponent) {
  if (exponent != 0 && !(exponent > 0) && base != 1 && !tf_is_minus_one(base)) return 0;
  T power = 1;
  // What is left of the negative exponents have a base of 1 or -1, where only parity counts.
  for (u64 bits = exponent > 0 ? (u64)exponent : (u64)exponent & 1; bits != 0; bits >>= 1) {
    if (bits & 1) power = tf_mul(power, base);
    base = tf_mul(base, base);
  }
  return power;
}

// NaN if either operand is, unlike fmaxf and fminf.
template <class T> TF_INLINE T tf_max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> TF_INLINE T tf_min(T a, T b) { return a < b || a != a ? a : b; }

// Truncates and saturates, with 0 for NaN.
template <class T, class F> TF_INLINE T tf_saturate(F x, T least, T most) {
  return x != x ? (T)0 : x <= (F)least ? least : x >= (F)most ? most : (T)x;
}

// n / d for 0 <= n < 2^63, from what the host worked out about d.
TF_INLINE i64 tf_quotient(i64 n, u64 magic, i64 shift) {
  return (i64)((__umul64hi((u64)n, magic) + (u64)n) >> (int)shift);
}
// The same for n and d below 2^31, whose factor is the other's high half, rounded up.
TF_INLINE i32 tf_quotient(i32 n, u64 magic, i64 shift) {
  return (i32)((__umulhi((u32)n, (u32)((magic - 1) >> 32) + 1) + (u32)n) >> (int)shift);
}
template <class I> TF_INLINE I tf_floor_quotient(I n, u64 magic, i64 shift) {
  return n < 0 ? ~tf_quotient(~n, magic, shift) : tf_quotient(n, magic, shift);
}
// Rounds down, for d >= 1.
template <class I> TF_INLINE I tf_floor_div(I n, I d) { return n < 0 ? ~(~n / d) : n / d; }

// Turns an index from data into a position. Launches run in order, so the first thread to claim
// the record, which is {claimed, tag, check, index}, belongs to the earliest one that failed.
// The alarm is in the host's memory, so that a call without a fault has nothing to copy.
TF_INLINE i64 tf_check(i64 index, i64 extent, u64* fault, u64* alarm, i64 tag, u32 check) {
  const i64 position = index < 0 ? index + extent : index;
  if ((u64)position < (u64)extent) return position;
  if (atomicCAS(fault, 0ull, 1ull) == 0) {
    fault[1] = (u64)tag;
    fault[2] = check;
    fault[3] = (u64)index;
    *alarm = 1;
  }
  return 0;
}
