// The conversions that sm_89 and later have in hardware.
INLINE float fw_from_float8_e4m3fn(u8 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
  return fw_from_float16((u16)pair);
}

INLINE u32 fw_widen_float8_pair(u32 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
  return pair;
}

INLINE u8 fw_to_float8_e4m3fn(float x) { return fw_convert_pair<E4M3>(x, 0.0f); }

INLINE u8 fw_to_float8_e5m2(float x) { return fw_convert_pair<E5M2>(x, 0.0f); }

INLINE u16 fw_pair_of_float8_e4m3fn(float low, float high) { return fw_convert_pair<E4M3>(low, high); }

INLINE u16 fw_pair_of_float8_e5m2(float low, float high) { return fw_convert_pair<E5M2>(low, high); }
