typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;

template <class T, class F> INLINE T fw_saturate(F x, T least, T greatest) {
  return x != x ? 0 : x <= (F)least ? least : x >= (F)greatest ? greatest : (T)x;
}

INLINE i32 fw_index_min(i32 a, i32 b) { return a < b ? a : b; }

INLINE i32 fw_index_max(i32 a, i32 b) { return a > b ? a : b; }

INLINE i32 fw_index_divide(u32 a, u32 b) { return a / b; }

template <class T> INLINE bool fw_index_is_below(T a, T b) { return sizeof(T) == 4 ? (u32)a < (u32)b : (u64)a < (u64)b; }

INLINE bool fw_unlikely(bool x) { return __builtin_expect(x, 0); }

template <class T> INLINE T fw_integer_power(T base, T exponent) {
  if ((T)-1 < 0 && (i64)exponent < 0) return base == 1 || base == (T)-1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1, square = base;
  for (u64 rest = exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return result;
}

template <class T> INLINE T fw_euclid(T a, T b) {
  while (a) {
    const T rest = (T)-1 < 0 && a == (T)-1 ? 0 : b % a;
    b = a, a = rest;
  }
  return b;
}

INLINE u64 fw_multiply_wide(u32 a, u32 b) { return (u64)a * b; }

// One of the four words of Philox4x32-10. Where lanes share a counter, the compiler computes them together.
INLINE u32 fw_philox(u64 key, u64 counter, u32 word) {
  u32 a = counter, b = counter >> 32, c = 0, d = 0;
  UNROLLED
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = fw_multiply_wide(a, 0xd2511f53u), second = fw_multiply_wide(c, 0xcd9e8d57u);
    a = (u32)(second >> 32) ^ b ^ ((u32)key + round * 0x9e3779b9u), b = second;
    c = (u32)(first >> 32) ^ d ^ ((u32)(key >> 32) + round * 0xbb67ae85u), d = first;
  }
  return word == 0 ? a : word == 1 ? b : word == 2 ? c : d;
}

// Both words of Philox2x32-10.
INLINE u64 fw_philox_pair(u32 key, u64 counter) {
  u32 a = counter, b = counter >> 32;
  UNROLLED
  for (u32 round = 0; round < 10; ++round) {
    const u64 product = fw_multiply_wide(a, 0xd256d193u);
    a = (u32)(product >> 32) ^ b ^ (key + round * 0x9e3779b9u), b = product;
  }
  return (u64)b << 32 | a;
}

// Rounds to nearest even in a format with M bits of mantissa. Magnitudes above `limit` become `limit`.
template <int M, int BIAS, int BITS> INLINE u32 fw_encode(float x, float limit, u32 nan) {
  const u32 sign = fw_bitcast<u32>(x) >> 31 << (BITS - 1);
  const float size = fw_bitcast<float>(fw_bitcast<u32>(x) & 0x7fffffffu);
  const float clamped = size > limit ? limit : size;
  const u32 bits = fw_bitcast<u32>(clamped);
  const u32 rounded = (bits + (1u << (22 - M)) - 1 + (bits >> (23 - M) & 1)) >> (23 - M);
  // Adding this power of two leaves a subnormal's digits, rounded, in the last places.
  const u32 anchor = (u32)(127 + 24 - BIAS - M) << 23;
  const u32 subnormal = fw_bitcast<u32>(clamped + fw_bitcast<float>(anchor)) - anchor;
  const u32 code = bits < (u32)(128 - BIAS) << 23 ? subnormal : rounded - ((u32)(127 - BIAS) << M);
  return sign | (x != x ? nan : code);
}

// Codes from `special` up are infinite or NaN.
template <int M, int BIAS, int BITS> INLINE float fw_decode(u32 code, u32 special) {
  const u32 size = code & ((1u << (BITS - 1)) - 1);
  const u32 normal = (size << (23 - M)) + ((u32)(127 - BIAS) << 23);
  const u32 subnormal = fw_bitcast<u32>((float)(i32)size * fw_bitcast<float>((u32)(128 - BIAS - M) << 23));
  const u32 bits = size >= special ? normal | 0x7f800000u : size >> M ? normal : subnormal;
  return fw_bitcast<float>(bits | code >> (BITS - 1) << 31);
}

INLINE float fw_round_bfloat16(float x) {
  const u32 bits = fw_bitcast<u32>(x);
  return fw_bitcast<float>((x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
}

INLINE u16 fw_to_float16(float x) { return fw_encode<10, 15, 16>(x, 65536.0f, 0x7e00); }

INLINE float fw_from_float16(u16 x) { return fw_decode<10, 15, 16>(x, 0x7c00); }

INLINE float fw_from_bfloat16(u16 x) { return fw_bitcast<float>((u32)x << 16); }

INLINE u16 fw_to_bfloat16(float x) { return fw_bitcast<u32>(fw_round_bfloat16(x)) >> 16; }

// Adding a power of two that is 13 places greater drops the digits.
INLINE float fw_round_float16(float x) {
  const u32 bits = fw_bitcast<u32>(x), power = bits & 0x7f800000u, least = 113u << 23, most = 143u << 23;
  const u32 raised = power < least ? least : power;
  const float anchor = fw_bitcast<float>((raised > most ? most : raised) + (13u << 23));
  const float size = (__builtin_fabsf(x) + anchor - anchor) * 0x1p112f * 0x1p-112f;  // from 2^16 it overflows
  return fw_bitcast<float>(fw_bitcast<u32>(size) | bits & 0x80000000u);
}

INLINE float fw_from_float8_e5m2(u8 x) { return fw_from_float16((u16)(x << 8)); }

INLINE u8 fw_to_float8_e5m2(float x) { return fw_encode<2, 15, 8>(x, 57344.0f, 0x7f); }

INLINE float fw_round_float8_e5m2(float x) { return fw_from_float8_e5m2(fw_to_float8_e5m2(x)); }

INLINE float fw_from_float8_e4m3fn(u8 x) { return fw_decode<3, 7, 8>(x, 0x7f); }

INLINE u8 fw_to_float8_e4m3fn(float x) { return fw_encode<3, 7, 8>(x, 448.0f, 0x7f); }

INLINE float fw_round_float8_e4m3fn(float x) { return fw_from_float8_e4m3fn(fw_to_float8_e4m3fn(x)); }

// NaN wins, and of two zeros the positive one.
template <class F, class Bits> INLINE F fw_greater(F a, F b) {
  const Bits ordered = fw_bitcast<Bits>(a > b ? a : b) & fw_bitcast<Bits>(b > a ? b : a);
  return fw_bitcast<F>((Bits)(ordered | -(Bits)((a != a) | (b != b))));
}

INLINE float fw_max(float a, float b) { return fw_greater<float, u32>(a, b); }
INLINE double fw_max(double a, double b) { return fw_greater<double, u64>(a, b); }

INLINE float fw_min(float a, float b) { return -fw_greater<float, u32>(-a, -b); }
INLINE double fw_min(double a, double b) { return -fw_greater<double, u64>(-a, -b); }

template <class F> struct fw_triple {
  F fields[3];
};

// Joins two of (count, mean, sum of squared deviations). Their order changes no bit of the result, so
// that both sides of a shuffle end alike.
template <class T> INLINE T fw_welford(T one, T other) {
  const bool leads = one.fields[0] != other.fields[0] ? one.fields[0] > other.fields[0] : one.fields[1] < other.fields[1];
  const T a = leads ? one : other, b = leads ? other : one;
  const auto count = a.fields[0] + b.fields[0], share = b.fields[0] / count, gap = b.fields[1] - a.fields[1];
  // A gap that is not finite would turn an infinite or a huge mean into NaN.
  const auto mean = gap - gap == 0 ? a.fields[1] + gap * share : a.fields[1] * (1 - share) + b.fields[1] * share;
  const T both = {{count, mean, a.fields[2] + b.fields[2] + gap * gap * (a.fields[0] * share)}};
  return b.fields[0] == 0 ? a : both;
}

// Coefficients run from the constant term up. They are weighted least-squares fits at Chebyshev
// nodes, and their functions have no branches, so that the compiler vectorises them.
INLINE float fw_polynomial(float, float c) { return c; }
template <class... Rest> INLINE float fw_polynomial(float x, float c, Rest... rest) {
  return FMA(fw_polynomial(x, rest...), x, c);
}

INLINE float fw_exp(float x) {
  const bool vanishes = x < -104.0f;  // set apart, because arithmetic that underflows is slow
  const float clamped = x > 89.0f ? 89.0f : vanishes ? 0.0f : x;
  const float shifted = FMA(clamped, 1.44269504f, 12582912.0f);  // leaves round(x / ln 2) in the low bits
  const float n = shifted - 12582912.0f;
  const float r = FMA(n, 1.904654299957768e-9f, FMA(n, -0.6931471824645996f, clamped));
  const float p = fw_polynomial(r, 1.0f, 1.0f, 0.5f, 0.16666517f, 0.04166627f, 0.008369078f, 0.0013946089f);
  const i32 power = (i32)(fw_bitcast<u32>(shifted) - 0x4b400000u), half = power >> 1;  // 2^power may not be a float
  const float scaled = p * fw_bitcast<float>((u32)(half + 127) << 23) * fw_bitcast<float>((u32)(power - half + 127) << 23);
  return vanishes ? 0.0f : scaled;
}
