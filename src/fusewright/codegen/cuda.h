#define INLINE __device__ __forceinline__
#ifdef ALL_REGISTERS  // defined when the compiler would otherwise spill, to fit more blocks
#define BLOCKS , 1
#else
#define BLOCKS
#endif

template <class To, class From> INLINE To fw_bitcast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

// The paired conversion runs at four times the rate of the single one, and leaves a float32.
INLINE float fw_round_bfloat16(float x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
}

INLINE u16 fw_to_float16(float x) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
  return pair;
}

INLINE float fw_from_float16(u16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

INLINE float fw_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE double fw_max(double a, double b) { return fw_greater<double, u64>(a, b); }

INLINE float fw_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE double fw_min(double a, double b) { return -fw_greater<double, u64>(-a, -b); }

template <class T> INLINE T fw_shuffle(T x, int bit) { return __shfl_xor_sync(0xffffffffu, x, 1 << bit); }

// Registers that wide accesses fill stay packed in words, so that nothing waits for a load before its use.
template <class T> INLINE T fw_get(const u32* words, int i) {
  if constexpr (sizeof(T) == 8) return fw_bitcast<T>(words[2 * i] | (u64)words[2 * i + 1] << 32);
  else if constexpr (sizeof(T) == 4) return fw_bitcast<T>(words[i]);
  else return (T)(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
}

template <class T> INLINE void fw_set(u32* words, int i, T x) {
  if constexpr (sizeof(T) == 8) {
    words[2 * i] = fw_bitcast<u64>(x);
    words[2 * i + 1] = fw_bitcast<u64>(x) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    words[i] = fw_bitcast<u32>(x);
  } else {
    const u32 shift = i * sizeof(T) % 4 * 8, mask = ((1u << 8 * sizeof(T)) - 1) << shift;
    words[i * sizeof(T) / 4] = (words[i * sizeof(T) / 4] & ~mask) | ((u32)x << shift & mask);
  }
}

template <int BYTES> INLINE void fw_load(u32* words, const void* from) {
  if constexpr (BYTES == 16) {
    const uint4 v = *(const uint4*)from;
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (BYTES == 8) {
    const uint2 v = *(const uint2*)from;
    words[0] = v.x, words[1] = v.y;
  } else {
    words[0] = *(const u32*)from;
  }
}

template <int BYTES> INLINE void fw_store(void* to, const u32* words) {
  if constexpr (BYTES == 16) *(uint4*)to = make_uint4(words[0], words[1], words[2], words[3]);
  else if constexpr (BYTES == 8) *(uint2*)to = make_uint2(words[0], words[1]);
  else *(u32*)to = words[0];
}

INLINE void fw_atomic_max(i64* to, i64 x) { atomicMax(to, x); }

INLINE u8 fw_check(u8 ok, const char* message) {
  if (!ok) __assertfail(message, "fusewright", 0, "kernel", 1);
  return ok;
}
