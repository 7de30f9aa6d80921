// Powers of floats. CUDA's err even where the result is a small integer, so 2^11 could be cast to
// 2047. These take the steps of the interpreter's, which are those of FreeBSD's e_pow.c:
//
//   Copyright (C) 2004 by Sun Microsystems, Inc. All rights reserved.
//   Permission to use, copy, modify, and distribute this software is freely granted, provided that
//   this notice is preserved.
//
// Every product is `__dmul_rn`, since one that fused into a sum would change the last bit.

// The upper 21 bits of a number, of which two have an exact product.
TF_INLINE double tf_head(double x) {
  return __longlong_as_double(__double_as_longlong(x) & -(1ll << 32));
}

// log2(x) as head + tail, for a positive normal x.
TF_INLINE void tf_log2_parts(double x, double& head, double& tail) {
  const i64 bits = __double_as_longlong(x), fraction = bits & ((1ll << 52) - 1);
  // x is m * 2^n, and m is near `centre`.
  const bool halved = fraction >> 32 >= 0xbb67a, middle = !halved && fraction >> 32 > 0x3988e;
  const i64 reduced = fraction | (halved ? 0x3fell : 0x3ffll) << 52;
  const double n = (double)((bits >> 52) - 1023 + halved), m = __longlong_as_double(reduced);
  const double centre = middle ? 1.5 : 1.0, centre_head = middle ? 5.84962487220764160156e-01 : 0.0;
  const double centre_tail = middle ? 1.35003920212974897128e-08 : 0.0;

  // s = (m - centre) / (m + centre)
  const double gap = m - centre, inverse = 1.0 / (m + centre);
  const double s = __dmul_rn(gap, inverse), s_head = tf_head(s);
  const double sum_head =
      __longlong_as_double(((reduced >> 33 | 0x20000000) + (middle ? 0xc0000 : 0x80000)) << 32);
  const double sum_tail = m - (sum_head - centre);
  const double s_tail =
      __dmul_rn(inverse, gap - __dmul_rn(s_head, sum_head) - __dmul_rn(s_head, sum_tail));

  // t = 3 + s^2 + ..., and log(m / centre) is 2/3 of p = s * t.
  const double square = __dmul_rn(s, s), square_head = __dmul_rn(s_head, s_head);
  double rest = 2.30660745775561754067e-01 + __dmul_rn(square, 2.06975017800338417784e-01);
  rest = 2.72728123808534006489e-01 + __dmul_rn(square, rest);
  rest = 3.33333329818377432918e-01 + __dmul_rn(square, rest);
  rest = 4.28571428578550184252e-01 + __dmul_rn(square, rest);
  rest = 5.99999999999994648725e-01 + __dmul_rn(square, rest);
  rest = __dmul_rn(__dmul_rn(square, square), rest) + __dmul_rn(s_tail, s_head + s);
  const double t_head = tf_head(3.0 + square_head + rest);
  const double t_tail = rest - (t_head - 3.0 - square_head);
  const double u = __dmul_rn(s_head, t_head), v = __dmul_rn(s_tail, t_head) + __dmul_rn(t_tail, s);
  const double p_head = tf_head(u + v), p_tail = v - (p_head - u);

  // The factors are 2 / (3 log 2): its head, its tail, and all of it.
  const double z_head = __dmul_rn(9.61796700954437255859e-01, p_head);
  const double z_tail = __dmul_rn(-7.02846165095275826516e-09, p_head) +
                        __dmul_rn(p_tail, 9.61796693925975554329e-01) + centre_tail;
  head = tf_head(z_head + z_tail + centre_head + n);
  tail = z_tail - (head - n - centre_head - z_head);
}

// 2^(head + tail), where that is a normal number.
TF_INLINE double tf_exp2_parts(double head, double tail) {
  const double rough = tf_head(tail + head), n = fabs(rough) > 0.5 ? round(rough) : 0.0;
  head -= n;
  // The factors are log 2: its head, all of it, and its tail.
  const double t = tf_head(tail + head), u = __dmul_rn(t, 6.93147182464599609375e-01);
  const double v = __dmul_rn(tail - (t - head), 6.93147180559945286227e-01) +
                   __dmul_rn(t, -1.90465429995776804525e-09);
  const double z = u + v, lost = v - (z - u), square = __dmul_rn(z, z);
  double series = -1.65339022054652515390e-06 + __dmul_rn(square, 4.13813679705723846039e-08);
  series = 6.61375632143793436117e-05 + __dmul_rn(square, series);
  series = -2.77777777770155933842e-03 + __dmul_rn(square, series);
  series = 1.66666666666666019037e-01 + __dmul_rn(square, series);
  const double c = z - __dmul_rn(square, series);
  const double r = __dmul_rn(z, c) / (c - 2.0) - (lost + __dmul_rn(z, lost));
  return __dmul_rn(1.0 - (r - z), __longlong_as_double(((i64)n + 1023) << 52));
}

__device__ __noinline__ double tf_power(double x, double y) {
  if (y == 1) return x;
  if (y == -1) return 1 / x;
  if (y == 2) return __dmul_rn(x, x);
  if (y == 0.5 && x > 0) return sqrt(x);
  const double size = fabs(x);
  const bool is_normal = size >= 0x1p-1022 && size <= 0x1.fffffffffffffp1023;
  if (is_normal && fabs(y) <= 0x1p31 && (x > 0 || y == rint(y))) {
    double log_head, log_tail;
    tf_log2_parts(size, log_head, log_tail);
    const double y_head = tf_head(y), head = __dmul_rn(y_head, log_head);
    const double tail = __dmul_rn(y - y_head, log_head) + __dmul_rn(y, log_tail);
    if (fabs(tail + head) < 1021) {
      const double power = tf_exp2_parts(head, tail);
      return x < 0 && ((i64)y & 1) ? -power : power;
    }
  }
  // Zeros, infinities, NaN and the ends of the range.
  return pow(x, y);
}

// `powf` is within 4 ulp. Only a result within 8 of an integer or a power of two pays for f64.
TF_INLINE float tf_power(float x, float y) {
  const float rough = powf(x, y), size = fabsf(rough);
  const bool near_integer = fabsf(size - rintf(size)) < size * 0x1p-20f;
  const bool near_binade = size > 0 && size < 1 && ((__float_as_uint(size) + 8) & 0x7fffff) <= 16;
  return near_integer || near_binade ? (float)tf_power((double)x, (double)y) : rough;
}
