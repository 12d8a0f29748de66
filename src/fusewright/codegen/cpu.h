#define INLINE static inline __attribute__((always_inline))
#define FMA __builtin_fmaf

template <class To, class From> INLINE To fw_bitcast(From x) {
  To to;
  __builtin_memcpy(&to, &x, sizeof to);
  return to;
}

INLINE void fw_atomic_max(i64* to, i64 x) {
  i64 seen = __atomic_load_n(to, __ATOMIC_RELAXED);
  while (seen < x && !__atomic_compare_exchange_n(to, &seen, x, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

INLINE void fw_atomic_add(i64* to, i64 x) { __atomic_fetch_add(to, x, __ATOMIC_RELAXED); }

INLINE void fw_prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // to the second level

INLINE i64 fw_fewer(i64 a, i64 b) { return a < b ? a : b; }

INLINE u8 fw_check(u8 ok, int* failure, int code) {
  if (!ok) __atomic_store_n(failure, code, __ATOMIC_RELAXED);
  return ok;
}

// For x <= 0. The polynomial is too small by 2^64 and the power too great, which reaches the subnormal numbers.
INLINE float fw_decay(float x) {
  const float clamped = x < -132.4f ? -132.4f : x, bias = 12582912.0f + 191, low = 0x1p-64f;
  const float shifted = __builtin_fmaf(clamped, 1.44269504f, bias), n = shifted - bias;
  const float r = __builtin_fmaf(n, 1.904654299957768e-9f, __builtin_fmaf(n, -0.6931471824645996f, clamped));
  const float p = fw_polynomial(r, low, low, low / 2, 0.16666517f * low, 0.04166627f * low, 0.008369078f * low,
                                0.0013946089f * low);
  return p * fw_bitcast<float>(fw_bitcast<u32>(shifted) << 23);
}

INLINE float fw_log(float x) {
  const bool tiny = x < 1.17549435e-38f;
  const u32 offset = fw_bitcast<u32>(tiny ? x * 8388608.0f : x) - 0x3f3504f3u;  // the mantissa lands in [sqrt(1/2), sqrt(2))
  const float n = (float)(((i32)offset >> 23) - (tiny ? 23 : 0));
  const float f = fw_bitcast<float>((offset & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
  const float s = f / (2.0f + f), z = s * s;
  const float tail = __builtin_fmaf(z, fw_polynomial(z, 0.66666776f, 0.399774f, 0.29875568f), -f);
  const float finite = __builtin_fmaf(n, 0.6931471824645996f, __builtin_fmaf(n, -1.904654299957768e-9f, __builtin_fmaf(s, tail, f)));
  return x == 0.0f ? -__builtin_inff() : x < 0.0f ? __builtin_nanf("") : x < __builtin_inff() ? finite : x;
}

INLINE float fw_tanh(float x) {
  const float size = __builtin_fabsf(x), z = size * size;
  const float p = fw_polynomial(z, -0.33333284f, 0.13331464f, -0.0537414f, 0.020644128f, -0.005710218f);
  const float near = __builtin_fmaf(size * z, p, size);
  const float far = 1.0f - 2.0f / (fw_exp(size > 10.0f ? 20.0f : 2.0f * size) + 1.0f);
  return __builtin_copysignf(size < 0.625f ? near : far, x);
}

INLINE float fw_erf(float x) {
  const float size = __builtin_fabsf(x), t = (size > 4.0f ? 4.0f : size) - 1.0f;
  const float p = fw_polynomial(size * size, 0.12837917f, -0.37612626f, 0.11283597f, -0.026854329f, 0.005189312f,
                                -0.0008018855f, 7.8824974e-05f);
  const float q = fw_polynomial(t, -1.8496056f, -2.6389663f, -0.8431268f, -0.041461945f, 0.009816606f,
                                -0.0017650675f, 0.00016790442f);
  const float near = __builtin_fmaf(size, p, size), far = 1.0f - fw_exp(q);
  return __builtin_copysignf(size < 1.0f ? near : far, x);
}
