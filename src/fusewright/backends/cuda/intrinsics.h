#define INLINE __device__ __forceinline__
#define FMA fmaf
#define UNROLLED _Pragma("unroll")
#ifdef FEWER  // defined when the compiler would otherwise spill, to fit more blocks
#define BLOCKS(n) , (n > FEWER ? n - FEWER : 1)
#define ANY_BLOCKS , 1
#else
#define BLOCKS(n) , n
#define ANY_BLOCKS
#endif
#ifdef __CUDA_ARCH__  // the emulator has versions that check each access
template <class T> using Global = T* __restrict__;
template <class T, int N> using Private = T[N];
#endif

template <class To, class From> INLINE To fw_bitcast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

INLINE void fw_prefetch(const void* address) {}

template <class T> INLINE T fw_shuffle(T x, int bit) {
  if constexpr (sizeof(T) <= 8) {
    return __shfl_xor_sync(0xffffffffu, x, 1 << bit);
  } else {
    for (auto& field : x.fields) field = __shfl_xor_sync(0xffffffffu, field, 1 << bit);
    return x;
  }
}

// Registers that wide accesses fill stay packed in words, so that nothing waits for a load before its use.
template <class T, class Words> INLINE T fw_get(Words& words, int i) {
  if constexpr (sizeof(T) == 8) return fw_bitcast<T>(words[2 * i] | (u64)words[2 * i + 1] << 32);
  else if constexpr (sizeof(T) == 4) return fw_bitcast<T>(words[i]);
  else return (T)(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
}

template <class T, class Words> INLINE void fw_set(Words& words, int i, T x) {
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

template <int BYTES, class Pointer, class Words> INLINE void fw_load(Pointer from, Words& words, int i) {
  if constexpr (BYTES == 16) {
    const uint4 v = fw_read<uint4>(from);
    words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
  } else if constexpr (BYTES == 8) {
    const uint2 v = fw_read<uint2>(from);
    words[i] = v.x, words[i + 1] = v.y;
  } else {
    words[i] = fw_read<u32>(from);
  }
}

template <int BYTES, class Words, class Pointer> INLINE void fw_load_streaming(Words& words, int i, Pointer from) { fw_load<BYTES>(from, words, i); }

template <int BYTES, class Words, class Pointer> INLINE void fw_load_and_prefetch(Words& words, int i, Pointer from) { fw_load<BYTES>(from, words, i); }

template <int BYTES, class Words, class Pointer> INLINE void fw_load_or_zero(Words& words, int i, Pointer from, bool wanted) {
  for (int word = 0; 4 * word < BYTES; ++word) words[i + word] = 0;
  if constexpr (BYTES == 2) words[i] = wanted ? (u16)from[0] : 0;
  else if (wanted) fw_load<BYTES>(from, words, i);
}

template <int BYTES, class Pointer, class Words> INLINE void fw_store(Pointer to, Words& words, int i) {
  if constexpr (BYTES == 16) fw_write(to, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
  else if constexpr (BYTES == 8) fw_write(to, uint2{words[i], words[i + 1]});
  else fw_write(to, words[i]);
}

// From global to shared memory, past the registers.
template <int BYTES, class To, class From> INLINE void fw_copy(To to, From from) {
  u32 words[4];
  fw_load<BYTES>(from, words, 0);
  fw_store<BYTES>(to, words, 0);
}

INLINE void fw_finish_copies() {}

INLINE u32 fw_pair_of_bfloat16(float low, float high) { return fw_to_bfloat16(low) | (u32)fw_to_bfloat16(high) << 16; }

INLINE u32 fw_pair_of_float16(float low, float high) { return fw_to_float16(low) | (u32)fw_to_float16(high) << 16; }

template <int SELECTOR> INLINE u32 fw_permute_bytes(u32 a, u32 b) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (u32)(u8)((a | (u64)b << 32) >> 8 * (SELECTOR >> 4 * i & 7)) << 8 * i;
  return picked;
}

INLINE u32 fw_and_xor(u32 a, u32 b, u32 c) { return (a & b) ^ c; }

template <auto WIDEN, auto PAIR> INLINE u32 fw_fma_of_halves(u32 a, u32 b, u32 c) {
  return PAIR(fmaf(WIDEN(a), WIDEN(b), WIDEN(c)), fmaf(WIDEN(a >> 16), WIDEN(b >> 16), WIDEN(c >> 16)));
}

INLINE u32 fw_packed_fma_bfloat16(u32 a, u32 b, u32 c) { return fw_fma_of_halves<fw_from_bfloat16, fw_pair_of_bfloat16>(a, b, c); }

INLINE u32 fw_packed_fma_float16(u32 a, u32 b, u32 c) { return fw_fma_of_halves<fw_from_float16, fw_pair_of_float16>(a, b, c); }

INLINE u32 fw_widen_float8_pair(u32 x) { return fw_pair_of_float16(fw_from_float8_e4m3fn((u8)x), fw_from_float8_e4m3fn((u8)(x >> 8))); }

INLINE u16 fw_pair_of_float8_e4m3fn(float low, float high) {
  return fw_to_float8_e4m3fn(low) | (u16)fw_to_float8_e4m3fn(high) << 8;
}

INLINE u16 fw_pair_of_float8_e5m2(float low, float high) {
  return fw_to_float8_e5m2(low) | (u16)fw_to_float8_e5m2(high) << 8;
}

template <int BYTES, auto PAIR, class Words, class Floats> INLINE void fw_pack_pairs(Words& words, int first, Floats& x, int i) {
#pragma unroll
  for (int word = first; word < first + BYTES / 4; ++word) {
    words[word] = PAIR(x[i], x[i + 1]), i += 2;
    if constexpr (sizeof(PAIR(0, 0)) == 2) words[word] |= (u32)PAIR(x[i], x[i + 1]) << 16, i += 2;
  }
}

template <int BYTES, auto PAIR, class Pointer, class Floats> INLINE void fw_store_pairs(Pointer to, Floats& x, int i) {
  u32 words[BYTES / 4];
  fw_pack_pairs<BYTES, PAIR>(words, 0, x, i);
  fw_store<BYTES>(to, words, 0);
}

// With a plain "if", the compiler would move the value's whole computation into the branch.
template <class T, class Pointer> INLINE void fw_write_if(u32 wanted, Pointer to, T x) { if (wanted) to[0] = x; }

INLINE void fw_atomic_max(i64* to, i64 x) { atomicMax(to, x); }

INLINE void fw_atomic_add(i64* to, i64 x) { atomicAdd((u64*)to, (u64)x); }

// A failure is reported when the thread ends, since a branch here would hold up the loads after it.
INLINE u8 fw_check(u8 ok, u32& failure, u32 code) {
  failure = ok ? failure : code;
  return ok;
}

INLINE void fw_fail(const char* message) { __assertfail(message, "fusewright", 0, "kernel", 1); }

// To within a unit in the last place, and 0 in place of a subnormal number.
INLINE float fw_inverse(float x) { return 1 / x; }
INLINE double fw_inverse(double x) { return 1 / x; }

// Joins two of (count, sum, sum of squared deviations), with the same bits in either order.
template <class T> INLINE T fw_moments(T a, T b) {
  const auto count = a.fields[0] + b.fields[0], weight = a.fields[0] * b.fields[0] * fw_inverse(count);
  const auto one = a.fields[1] * fw_inverse(a.fields[0]), other = b.fields[1] * fw_inverse(b.fields[0]);
  const auto between = weight > 0 && one != other ? (one - other) * (one - other) * weight : 0;
  return {{count, a.fields[1] + b.fields[1], a.fields[2] + b.fields[2] + between}};
}

template <class T> INLINE T fw_moments_sum(T batch, T x) {
  return {{batch.fields[0] + 1, batch.fields[1] + x.fields[1], 0}};
}

INLINE float fw_add_square(float total, float x) { return fmaf(x, x, total); }
INLINE double fw_add_square(double total, double x) { return fma(x, x, total); }

template <class T> INLINE T fw_moments_squares(T batch, T x) {
  batch.fields[2] = fw_add_square(batch.fields[2], x.fields[1] - batch.fields[1] * fw_inverse(batch.fields[0]));
  return batch;
}

// exp of a gap below the greatest element, for a sum that is at least 1: tiny results need not be exact.
INLINE float fw_weight(float gap) { return expf(gap); }
INLINE double fw_weight(double gap) { return exp(gap); }

// The hardware's exp is a little too small on average, and that would add up over a sum's many joins.
INLINE float fw_rescale(float gap) { return fw_exp(gap); }
INLINE double fw_rescale(double gap) { return exp(gap); }

// Joins two of (greatest element, sum of exp(element - greatest), 0), with the same bits in either order.
template <class T> INLINE T fw_exp_sum(T a, T b) {
  const auto gap = a.fields[0] - b.fields[0], scale = a.fields[0] == b.fields[0] ? 1 : fw_rescale(gap < 0 ? gap : -gap);
  const auto leader = gap < 0 ? b.fields[1] : a.fields[1], other = gap < 0 ? a.fields[1] : b.fields[1];
  return {{fw_max(a.fields[0], b.fields[0]), leader + other * scale, 0}};
}

template <class T> INLINE T fw_exp_sum_peak(T batch, T x) { return {{fw_max(batch.fields[0], x.fields[0]), 0, 0}}; }

template <class T> INLINE T fw_exp_sum_weights(T batch, T x) {
  const auto peak = batch.fields[0];
  batch.fields[1] += fw_weight(x.fields[0] - (peak - peak == 0 ? peak : 0));  // a masked batch must not give NaN
  return batch;
}

// Its error grows with x, to a hundredth of a float16's last place. Squaring reaches the subnormal numbers.
INLINE float fw_rough_exp(float x) { return expf(x); }

INLINE float fw_rough_exp2(float x) { return exp2f(x); }

INLINE i32 fw_swizzle(u32 offset, int shift, u32 mask) { return offset ^ (offset >> shift & mask); }

// Keeps the compiler from reassociating a sum, so that its loop-invariant part can be hoisted.
template <class T> INLINE T fw_opaque(T x) { return x; }

INLINE void fw_mbarrier_init_fence() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

template <int BYTES, class To, class From> INLINE void fw_async_copy(To to, From from, bool wanted) { fw_cp_async<BYTES, false>(to, from, wanted); }

template <int BYTES, class To, class From> INLINE void fw_async_copy_prefix(To to, From from, u32 live) { fw_cp_async<BYTES, true>(to, from, live); }

// A wgmma descriptor: the 128-byte swizzle, the bytes to the next 8 lines and to the next block, and the address.
INLINE u64 fw_matrix_descriptor(u32 offset, u32 block_bytes) {
  return 1ull << 62 | 1024ull >> 4 << 32 | block_bytes >> 4 << 16 | ((fw_shared_address(fw_tile<u8>(0)) + offset) >> 4 & 0x3fff);
}

INLINE u32 fw_to_tf32(u32 x) { return x; }

// A float32 product is three of TF32: of the high parts, and of each high part with the other low one. The tensor
// cores truncate their sums, so each small sum joins the accumulator by a true addition.
template <auto MMA> INLINE void fw_mma_3xtf32(float* accumulator, const u32* a, const u32* b) {
  u32 high[2][4], low[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 x = i < 4 ? a[i] : b[i - 4], rounded = (x + 0x1000) & ~0x1fffu;
    high[i / 4][i % 4] = rounded, low[i / 4][i % 4] = fw_bitcast<u32>(fw_bitcast<float>(x) - fw_bitcast<float>(rounded));
  }
  float sums[8] = {};
  MMA(sums, low[0], high[1]), MMA(sums, high[0], low[1]), MMA(sums, high[0], high[1]);
#pragma unroll
  for (int i = 0; i < 8; ++i) accumulator[i] += sums[i];
}
