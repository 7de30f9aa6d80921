// What NVRTC declares without any header.

// Vector types.

#define SIM_VECTORS(name, T)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char) SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short) SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int) SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long) SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float) SIM_VECTORS(double, double)

// Barriers, shuffles and votes. The line tells one from another.

#define SIM_LINE int line = __builtin_LINE()

inline int __syncthreads_count(int vote, SIM_LINE) { return sim::wait(line, sim::BARRIER, 0, !!vote); }
inline void __syncthreads(SIM_LINE) { __syncthreads_count(0, line); }
inline int __syncthreads_or(int vote, SIM_LINE) { return __syncthreads_count(vote, line) != 0; }
inline int __syncthreads_and(int vote, SIM_LINE) { return __syncthreads_count(!vote, line) == 0; }
inline void __syncwarp(unsigned mask = ~0u, SIM_LINE) {
    if (mask != ~0u) sim::trap(line, sim::PARTIAL_MASK);
    sim::wait(line, sim::WARP_BARRIER, 0, 0);
}
[[noreturn]] inline void __trap(SIM_LINE) { sim::trap(line, sim::EXPLICIT); }

template <class T> T __shfl_sync(unsigned mask, T value, int from, int width = 32, SIM_LINE) {
    return sim::exchange(value, line, mask)[(sim::lane() & -width) | (from & (width - 1))];
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32, SIM_LINE) {
    unsigned lane = sim::lane();
    return sim::exchange(value, line, mask)[lane % width >= by % 32 ? lane - by % 32 : lane];
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32, SIM_LINE) {
    unsigned lane = sim::lane();
    return sim::exchange(value, line, mask)[lane % width + by % 32 < width ? lane + by % 32 : lane];
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, SIM_LINE) {
    unsigned lane = sim::lane(), from = lane ^ (bits & 31);
    return sim::exchange(value, line, mask)[from <= (lane | (width - 1)) ? from : lane];
}
inline unsigned __ballot_sync(unsigned mask, int vote, SIM_LINE) {
    auto votes = sim::exchange<int>(vote != 0, line, mask);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane] == 1) << lane;
    return ballot;
}
inline int __any_sync(unsigned mask, int vote, SIM_LINE) { return __ballot_sync(mask, vote, line) != 0; }
inline int __all_sync(unsigned mask, int vote, SIM_LINE) { return __ballot_sync(mask, !vote, line) == 0; }

// Memory.

inline void __threadfence() { asm volatile("mfence" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> T __ldcv(const T* address) { return *address; }
template <class T> void __stcg(T* address, T value) { *address = value; }
template <class T> void __stcs(T* address, T value) { *address = value; }
inline void* memcpy(void* to, const void* from, size_t bytes) {
    sim::check(from, bytes, sim::READ);
    sim::check(to, bytes, sim::WRITE);
    return __builtin_memcpy(to, from, bytes);
}

namespace sim {
template <class T> struct Same { typedef T Type; };

template <class T, class Update> SIM_UNCHECKED T atomic(T* address, int line, Update update) {
    if ((size_t)address % sizeof(T)) trap(line, MISALIGNED);
    check(address, sizeof(T), ATOMIC);
    T old = *address, next;
    do next = update(old);
    while (!__atomic_compare_exchange(address, &old, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}
}  // namespace sim

#define SIM_ATOMIC(name, result)                                                       \
    template <class T> T name(T* address, typename sim::Same<T>::Type x, SIM_LINE) {   \
        return sim::atomic(address, line, [x](T old) -> T { return result; });         \
    }
SIM_ATOMIC(atomicAdd, old + x) SIM_ATOMIC(atomicSub, old - x) SIM_ATOMIC(atomicExch, x)
SIM_ATOMIC(atomicMin, x < old ? x : old) SIM_ATOMIC(atomicMax, x > old ? x : old)
SIM_ATOMIC(atomicAnd, old & x) SIM_ATOMIC(atomicOr, old | x) SIM_ATOMIC(atomicXor, old ^ x)
SIM_ATOMIC(atomicInc, old >= x ? 0 : old + 1) SIM_ATOMIC(atomicDec, old == 0 || old > x ? x : old - 1)
template <class T>
T atomicCAS(T* address, typename sim::Same<T>::Type expected, typename sim::Same<T>::Type x, SIM_LINE) {
    return sim::atomic(address, line, [=](T old) { return old == expected ? x : old; });
}

// Floating-point functions that are exact or correctly rounded. The others are in maths.h.

#define SIM_UNARY(name)                                                \
    extern "C" float name##f(float) noexcept;                          \
    extern "C" double name(double) noexcept;                           \
    inline float name(float x) { return name##f(x); }
#define SIM_BINARY(name)                                               \
    extern "C" float name##f(float, float) noexcept;                   \
    extern "C" double name(double, double) noexcept;                   \
    inline float name(float x, float y) { return name##f(x, y); }
SIM_UNARY(sqrt) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round) SIM_UNARY(rint)
SIM_UNARY(nearbyint) SIM_UNARY(fabs)
SIM_BINARY(fmod) SIM_BINARY(remainder) SIM_BINARY(copysign) SIM_BINARY(fmin) SIM_BINARY(fmax)
SIM_BINARY(nextafter)
SIM_INLINE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
SIM_INLINE float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
SIM_INLINE double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
inline double ldexp(double x, int power) { return __builtin_ldexp(x, power); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#define SIM_ROUNDED(letter, T)                                \
    inline T __##letter##add_rn(T x, T y) { return x + y; }   \
    inline T __##letter##sub_rn(T x, T y) { return x - y; }   \
    inline T __##letter##mul_rn(T x, T y) { return x * y; }   \
    inline T __##letter##div_rn(T x, T y) { return x / y; }   \
    inline T __##letter##rcp_rn(T x) { return 1 / x; }        \
    inline T __##letter##sqrt_rn(T x) { return sqrt(x); }     \
    inline T min(T x, T y) { return fmin(x, y); }             \
    inline T max(T x, T y) { return fmax(x, y); }             \
    inline T abs(T x) { return fabs(x); }
SIM_ROUNDED(f, float) SIM_ROUNDED(d, double)

// Integer functions.

template <class X, class Y> auto min(X x, Y y) -> decltype(x + y) { return x < y ? x : y; }
template <class X, class Y> auto max(X x, Y y) -> decltype(x + y) { return x > y ? x : y; }
template <class X> auto abs(X x) -> decltype(-x) { return x < 0 ? -x : x; }
inline long long llabs(long long x) { return abs(x); }
inline long long llmin(long long x, long long y) { return min(x, y); }
inline long long llmax(long long x, long long y) { return max(x, y); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(sim::u64 x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (sim::u64)x * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return (__int128)x * y >> 64; }
inline sim::u64 __umul64hi(sim::u64 x, sim::u64 y) { return (unsigned __int128)x * y >> 64; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    sim::u64 bytes = (sim::u64)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// Conversions.

#define SIM_BITS(name, From, To) SIM_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
SIM_BITS(__float_as_int, float, int) SIM_BITS(__int_as_float, int, float)
SIM_BITS(__float_as_uint, float, unsigned) SIM_BITS(__uint_as_float, unsigned, float)
SIM_BITS(__double_as_longlong, double, long long) SIM_BITS(__longlong_as_double, long long, double)

namespace sim {
// PTX's `cvt` saturates. NaN gives 0 from f32 to 32 bits, and otherwise only the top bit.
template <class To, class From> To saturate(From x) {
    constexpr To top = To(1) << (8 * sizeof(To) - 1), least = top < 0 ? top : 0, most = ~least;
    if (x != x) return sizeof(From) == 4 && sizeof(To) == 4 ? 0 : top;
    return x <= From(least) ? least : x >= From(most) ? most : To(x);
}

// The float next to a number on the side of zero.
inline float toward_zero(long double x) {
    float nearest = x;
    return __builtin_fabsl(nearest) > __builtin_fabsl(x) ? nextafterf(nearest, 0) : nearest;
}
}  // namespace sim

#define SIM_TO_INTEGER(From, to, To)                                              \
    inline To __##From##2##to##_rz(From x) { return sim::saturate<To>(x); }        \
    inline To __##From##2##to##_rn(From x) { return sim::saturate<To>(rint(x)); }  \
    inline To __##From##2##to##_rd(From x) { return sim::saturate<To>(floor(x)); } \
    inline To __##From##2##to##_ru(From x) { return sim::saturate<To>(ceil(x)); }
#define SIM_INTEGER(name, T)                                                 \
    SIM_TO_INTEGER(float, name, T) SIM_TO_INTEGER(double, name, T)           \
    inline float __##name##2float_rn(T x) { return x; }                      \
    inline float __##name##2float_rz(T x) { return sim::toward_zero(x); }    \
    inline double __##name##2double_rn(T x) { return x; }
SIM_INTEGER(int, int) SIM_INTEGER(uint, unsigned) SIM_INTEGER(ll, long long) SIM_INTEGER(ull, sim::u64)
inline float __double2float_rn(double x) { return x; }
inline float __double2float_rz(double x) { return sim::toward_zero(x); }
