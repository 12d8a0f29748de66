// What only a real GPU compiles. The emulator has its own version of each, or takes the portable one.
// One instruction rounds two floats and packs them. It runs at four times the rate of a single conversion.
enum { F16, BF16, E4M3, E5M2 };
template <int FORMAT> INLINE u32 fw_convert_pair(float low, float high) {
  u32 halves;
  u16 bytes;
  if constexpr (FORMAT == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  if constexpr (FORMAT == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  if constexpr (FORMAT == E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  if constexpr (FORMAT == E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return FORMAT == F16 || FORMAT == BF16 ? halves : bytes;
}

INLINE u32 fw_pair_of_float16(float low, float high) { return fw_convert_pair<F16>(low, high); }

INLINE u32 fw_pair_of_bfloat16(float low, float high) { return fw_convert_pair<BF16>(low, high); }

INLINE u16 fw_to_float16(float x) { return fw_convert_pair<F16>(x, 0.0f); }

INLINE u16 fw_to_bfloat16(float x) { return fw_convert_pair<BF16>(x, 0.0f); }

// A bfloat16 in the high half of a word is already a float32.
INLINE float fw_round_bfloat16(float x) { return __uint_as_float(fw_convert_pair<BF16>(0.0f, x)); }

INLINE float fw_from_float16(u16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

INLINE float fw_round_float16(float x) { return fw_from_float16(fw_to_float16(x)); }

INLINE u32 fw_packed_fma_bfloat16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 fw_packed_fma_float16(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <int SELECTOR> INLINE u32 fw_permute_bytes(u32 a, u32 b) { return __byte_perm(a, b, SELECTOR); }

// From a 64-bit product by a constant above 2**31, the compiler would make three instructions.
INLINE u64 fw_multiply_wide(u32 a, u32 b) { return (u64)__umulhi(a, b) << 32 | a * b; }

// With two constants, the compiler would use two instructions.
INLINE u32 fw_and_xor(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#define fw_load_with_hint(hint) \
  u32* to = &words[i]; \
  const u64 address = __cvta_generic_to_global(from); \
  if constexpr (BYTES == 4) asm volatile("ld.global" hint ".b32 %0, [%1];" : "=r"(to[0]) : "l"(address)); \
  else if constexpr (BYTES == 8) asm volatile("ld.global" hint ".v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(address)); \
  else asm volatile("ld.global" hint ".v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(address))

template <int BYTES, class Words, class Pointer> INLINE void fw_load_streaming(Words& words, int i, Pointer from) { fw_load_with_hint(".L1::no_allocate.L2::128B"); }

template <int BYTES, class Words, class Pointer> INLINE void fw_load_and_prefetch(Words& words, int i, Pointer from) { fw_load_with_hint(".L2::256B"); }

template <int BYTES, class Words, class Pointer> INLINE void fw_load_or_zero(Words& words, int i, Pointer from, bool wanted) {
  u32 x[4] = {};
#define LOAD_IF(type, registers) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" type " " registers ", [%4]; }" \
               : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3]) : "l"(__cvta_generic_to_global(from)), "r"((u32)wanted))
  if constexpr (BYTES == 16) LOAD_IF(".v4.b32", "{%0, %1, %2, %3}");
  else if constexpr (BYTES == 8) LOAD_IF(".v2.b32", "{%0, %1}");
  else if constexpr (BYTES == 4) LOAD_IF(".b32", "%0");
  else LOAD_IF(".u16", "%0");
#pragma unroll
  for (int word = 0; 4 * word < BYTES; ++word) words[i + word] = x[word];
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

extern __shared__ __align__(16) u8 shared_memory[];
template <class T, int N> INLINE T* fw_shared(int start) { return (T*)(shared_memory + start); }

template <class T> INLINE T* fw_remote(T* own, int block) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(block));
  return theirs;
}

INLINE void fw_cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void fw_cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Until the stream's earlier kernels have ended, and their stores can be seen. It always gives true. The compilers
// would move loads of restricted arrays above the wait, but not above a branch on the time after it.
INLINE bool fw_wait_for_earlier_kernels() {
  u64 time;
  asm volatile("griddepcontrol.wait; mov.u64 %0, %%clock64;" : "=l"(time)::"memory");
  return time != ~0ull;
}

INLINE void fw_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

INLINE void fw_prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class V, class T> INLINE V fw_read(T* from) { return *(const V*)from; }

template <class V, class T> INLINE void fw_write(T* to, V x) { *(V*)to = x; }

template <int BYTES, class To, class From> INLINE void fw_copy(To to, From from) {
  const u32 place = __cvta_generic_to_shared(to);
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(place), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(place), "l"(from), "n"(BYTES) : "memory");
}

INLINE void fw_finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class T, class Pointer> INLINE void fw_write_if(u32 wanted, Pointer to, T x) {
#define STORE(bits, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b" #bits " [%1], %2; }" \
               ::"r"(wanted), "l"(__cvta_generic_to_global(to)), __VA_ARGS__ : "memory")
  if constexpr (sizeof(T) == 1) STORE(8, "h"((u16)x));
  else if constexpr (sizeof(T) == 2) STORE(16, "h"((u16)x));
  else if constexpr (sizeof(T) == 4) STORE(32, "r"(fw_bitcast<u32>(x)));
  else STORE(64, "l"(fw_bitcast<u64>(x)));
}

// The conversion itself saturates, to 32 or 64 bits.
template <class T, class F> INLINE T fw_saturate(F x, T least, T greatest) {
  constexpr bool is_float = sizeof(F) == 4, is_signed = (T)-1 < 0;
  T whole;
  if constexpr (sizeof(T) == 8 && is_signed) whole = is_float ? __float2ll_rz(x) : __double2ll_rz(x);
  else if constexpr (sizeof(T) == 8) whole = is_float ? __float2ull_rz(x) : __double2ull_rz(x);
  else if constexpr (sizeof(T) == 4 && !is_signed) whole = is_float ? __float2uint_rz(x) : __double2uint_rz(x);
  else whole = min(max(is_float ? __float2int_rz(x) : __double2int_rz(x), (i32)least), (i32)greatest);
  return x != x ? 0 : whole;
}

INLINE float fw_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE double fw_inverse(double x) { return 1 / x; }

INLINE float fw_rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fw_weight(float gap) { return fw_rough_exp2(gap * 1.44269504f); }
INLINE double fw_weight(double gap) { return exp(gap); }

INLINE float fw_rough_exp(float x) {
  const float root = fw_rough_exp2(x * 0.72134752f);
  return root * root;
}
