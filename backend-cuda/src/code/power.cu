// Powers of floats. CUDA's err even where the result is a small integer, so 2^11 could be cast to
// 2047. If r is nearly x^y, then x^y = r * exp(y log x - log r), and the exponent there is so small
// that exp is 1 plus it. So logarithms of more than the usual precision mend the last bits.

// A number as the sum of a double and a much smaller one.
struct tf_pair {
  double head, tail;
};

// `__dmul_rn` never fuses into a sum, so the tail is what the head lacks.
TF_INLINE tf_pair tf_pair_product(tf_pair a, tf_pair b) {
  const double head = __dmul_rn(a.head, b.head);
  return {head, fma(a.head, b.head, -head) + (a.head * b.tail + a.tail * b.head)};
}

TF_INLINE tf_pair tf_pair_sum(tf_pair a, tf_pair b) {
  const double head = a.head + b.head, from_b = head - a.head;
  return {head, (a.head - (head - from_b)) + (b.head - from_b) + (a.tail + b.tail)};
}

// The logarithm of a positive normal number, to about 64 bits.
TF_INLINE tf_pair tf_pair_log(double x) {
  // x is m * 2^n, with m from 0.7 to 1.4.
  const i64 bits = __double_as_longlong(x), n = (bits - __double_as_longlong(0.7)) >> 52;
  const double m = __longlong_as_double(bits - n * (1ll << 52));
  // log m = 2 (s + s^3/3 + s^5/5 + ...), where s = (m - 1) / (m + 1).
  const tf_pair below = tf_pair_sum({m, 0}, {1, 0});
  const double head = (m - 1) / below.head;
  const tf_pair s = {head, (fma(-head, below.head, m - 1) - head * below.tail) / below.head};
  const tf_pair square = tf_pair_product(s, s), third = {1.0 / 3, 0x1p-54 / 3};
  double rest = 0;
  for (int odd = 27; odd >= 5; odd -= 2) rest = (rest + 1.0 / odd) * square.head;
  const tf_pair higher = tf_pair_product(tf_pair_product(s, square), tf_pair_sum(third, {rest, 0}));
  const tf_pair half = tf_pair_sum(s, higher), log_2 = {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
  return tf_pair_sum(tf_pair_product({(double)n, 0}, log_2), {2 * half.head, 2 * half.tail});
}

TF_INLINE bool tf_is_normal(double x) {
  return fabs(x) >= 0x1p-1022 && fabs(x) <= 0x1.fffffffffffffp1023;
}

__device__ __noinline__ double tf_power(double x, double y) {
  const double rough = pow(x, y);
  if (!tf_is_normal(x) || !tf_is_normal(y) || !tf_is_normal(rough)) return rough;
  const tf_pair wanted = tf_pair_product({y, 0}, tf_pair_log(fabs(x))), got = tf_pair_log(fabs(rough));
  return fma(rough, (wanted.head - got.head) + (wanted.tail - got.tail), rough);
}

// `powf` is within 4 ulp. Only a result within 8 of an integer or a power of two pays for f64.
TF_INLINE float tf_power(float x, float y) {
  const float rough = powf(x, y), size = fabsf(rough);
  const bool near_integer = fabsf(size - rintf(size)) < size * 0x1p-20f;
  const bool near_binade = size > 0 && size < 1 && ((__float_as_uint(size) + 8) & 0x7fffff) <= 16;
  return near_integer || near_binade ? (float)tf_power((double)x, (double)y) : rough;
}
