// The functions that a GPU does not round correctly. Each errs here by all that the CUDA C++
// Programming Guide allows it, in the tables of its appendix "Mathematical Functions".

namespace sim {

// Moves a correctly rounded result by `ulps`, up or down as a hash of its magnitude says. As on a
// GPU, 0, 1, infinity and NaN are exact, so that exp(0) is 1 and tanh saturates, and no error
// carries a result past one of them.
template <class Bits, class T> SIM_INLINE T disturb(T x, Bits ulps) {
    constexpr Bits sign = Bits(1) << (8 * sizeof(T) - 1), one = __builtin_bit_cast(Bits, T(1));
    constexpr Bits infinity = __builtin_bit_cast(Bits, T(__builtin_inf()));
    const Bits bits = __builtin_bit_cast(Bits, x), size = bits & ~sign;
    if (size == 0 || size == one || size >= infinity) return x;
    const Bits least = size < one ? 1 : one, most = size < one ? one : infinity - 1;
    u64 hash = size * 0x9e3779b97f4a7c15ull;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15ull;
    const Bits up = most - size < ulps ? most : size + ulps;
    const Bits down = size - least < ulps ? least : size - ulps;
    return __builtin_bit_cast(T, Bits((bits & sign) | (hash >> 63 ? up : down)));
}

// The host computes in the next wider type, so that its own error does not add to this one.
inline float as_float(double x, unsigned ulps) { return disturb<unsigned>(float(x), ulps); }
inline double as_double(long double x, unsigned ulps) { return disturb<u64>(double(x), ulps); }

// An absolute error, for the intrinsics whose bound is one.
inline float displaced(double x, float error) { return as_float(x, 1) > float(x) ? x + error : x - error; }

}  // namespace sim

#define SIM_INEXACT(name, single, twice)                                                      \
    inline float name##f(float x) { return sim::as_float(__builtin_##name(x), single); }      \
    inline float name(float x) { return name##f(x); }                                         \
    inline double name(double x) { return sim::as_double(__builtin_##name##l(x), twice); }
#define SIM_INEXACT_2(name, single, twice)                                                               \
    inline float name##f(float x, float y) { return sim::as_float(__builtin_##name(x, y), single); }     \
    inline float name(float x, float y) { return name##f(x, y); }                                        \
    inline double name(double x, double y) { return sim::as_double(__builtin_##name##l(x, y), twice); }

// The name, and the bounds in ulp for f32 and f64.
SIM_INEXACT(exp, 2, 1) SIM_INEXACT(exp2, 2, 1) SIM_INEXACT(exp10, 2, 1) SIM_INEXACT(expm1, 1, 1)
SIM_INEXACT(log, 1, 1) SIM_INEXACT(log2, 1, 1) SIM_INEXACT(log10, 2, 1) SIM_INEXACT(log1p, 1, 1)
SIM_INEXACT(sin, 2, 2) SIM_INEXACT(cos, 2, 2) SIM_INEXACT(tan, 4, 2)
SIM_INEXACT(asin, 2, 2) SIM_INEXACT(acos, 2, 2) SIM_INEXACT(atan, 2, 2)
SIM_INEXACT(sinh, 3, 2) SIM_INEXACT(cosh, 2, 1) SIM_INEXACT(tanh, 2, 1)
SIM_INEXACT(asinh, 3, 3) SIM_INEXACT(acosh, 4, 3) SIM_INEXACT(atanh, 3, 2)
SIM_INEXACT(erf, 2, 2) SIM_INEXACT(erfc, 4, 5) SIM_INEXACT(lgamma, 6, 4) SIM_INEXACT(tgamma, 5, 10)
SIM_INEXACT(cbrt, 1, 1)
SIM_INEXACT_2(pow, 4, 2) SIM_INEXACT_2(atan2, 3, 2) SIM_INEXACT_2(hypot, 3, 2)

inline float rsqrtf(float x) { return sim::as_float(1 / __builtin_sqrt(x), 2); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return sim::as_double(1 / __builtin_sqrtl(x), 1); }

// The fast intrinsics.

inline float __expf(float x) {
    // Beyond 104 the result is 0 or infinite.
    return sim::as_float(__builtin_exp(x), 2 + unsigned(1.173f * fminf(fabsf(x), 104)));
}
inline float __logf(float x) {
    const double exact = __builtin_log(x);
    return 0.5f <= x && x <= 2 ? sim::displaced(exact, 3.58e-7f) : sim::as_float(exact, 3);
}
inline float __log2f(float x) {
    const double exact = __builtin_log2(x);
    return 0.5f <= x && x <= 2 ? sim::displaced(exact, 0x1p-22f) : sim::as_float(exact, 2);
}
inline float __sinf(float x) { return sim::displaced(__builtin_sin(x), 3.58e-7f); }
inline float __cosf(float x) { return sim::displaced(__builtin_cos(x), 4.17e-7f); }
inline float __fdividef(float x, float y) {
    return fabsf(y) > 0x1p126f ? x * copysignf(0, y) : sim::as_float(double(x) / y, 2);
}
