#define INLINE static inline __attribute__((always_inline))
#define ALWAYS_INLINE __attribute__((always_inline))
#define FMA __builtin_fmaf
#define UNROLLED _Pragma("GCC unroll 16")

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

// AMD's cores gain from a prefetch to the first level. On Intel's, it would hold one of the few line fill buffers.
INLINE void fw_prefetch_near(const void* address) {
#if __SSE4A__
  __builtin_prefetch(address, 0, 3);
#else
  fw_prefetch(address);
#endif
}

INLINE i64 fw_fewer(i64 a, i64 b) { return a < b ? a : b; }

INLINE i64 fw_more(i64 a, i64 b) { return a > b ? a : b; }

template <int BYTES> struct fw_register {
  typedef char bytes __attribute__((vector_size(BYTES), aligned(1), may_alias));
};

// The largest piece of so many bytes that one register takes.
constexpr int fw_piece(int bytes) {
#if __AVX512BW__ && __AVX512VL__
  return bytes % 64 == 0 ? 64 : bytes % 32 == 0 ? 32 : bytes % 16 == 0 ? 16 : 0;
#else
  return 0;
#endif
}

INLINE u64 fw_first(i64 bits) { return bits >= 64 ? ~0ull : bits <= 0 ? 0 : (1ull << bits) - 1; }

// Lanes beside the live ones take whatever lies there in memory, or zero where that may be another page.
template <int N, class T> INLINE void fw_load_live(T* to, const T* from, i64 start, i64 end) {
  if (start < end && __builtin_expect((u64)from % 4096 + N * sizeof(T) <= 4096 || end - start == N, true)) {
    #pragma omp simd
    for (int n = 0; n < N; ++n) to[n] = from[n];
  } else {
    #pragma omp simd
    for (int n = 0; n < N; ++n) to[n] = 0;
    if (start < end) __builtin_memcpy(to + start, from + start, (end - start) * sizeof(T));
  }
}

// The same with no branch, by masked loads. On AMD's cores those are slow if they miss the cache.
template <int N, class T> INLINE void fw_load_cached_live(T* to, const T* from, i64 start, i64 end) {
  constexpr int size = sizeof(T), piece = fw_piece(N * size);
  if constexpr (piece > 0) {
    typedef typename fw_register<piece>::bytes bytes;
    UNROLLED
    for (int n = 0; n < N * size / piece; ++n) {
      const u64 live = fw_first(end * size - n * piece) & ~fw_first(start * size - n * piece);
      asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(((bytes*)to)[n]) : "m"(((const bytes*)from)[n]), "Yk"(live));
    }
  } else {
    fw_load_live<N>(to, from, start, end);
  }
}

// Which lanes are live. A compiler would compare their numbers in 64 bits.
template <int N, class T> INLINE void fw_mark_live(T* to, const T*, i64 start, i64 end) {
  const T first = fw_fewer(start, N), last = fw_more(end, 0);
  #pragma omp simd
  for (T n = 0; n < N; ++n) to[n] = -((first <= n) & (n < last));
}

// The live lanes start with the first.
template <int N, class T> INLINE void fw_store_live(T* to, const T* from, i64, i64 live) {
  constexpr int size = sizeof(T), piece = fw_piece(N * size);
  if constexpr (piece > 0) {
    typedef typename fw_register<piece>::bytes bytes;
    for (int n = 0; n < N * size / piece; ++n)
      asm("vmovdqu8 %1, %0%{%2%}" : "+m"(((bytes*)to)[n]) : "v"(((const bytes*)from)[n]), "Yk"(fw_first(live * size - n * piece)));
  } else {
    __builtin_memcpy(to, from, live * size);
  }
}

// How many of N elements one instruction converts between float16 and float32.
constexpr int fw_halves(int count) { return fw_piece(count * 4) == 64 ? 16 : 8; }

template <int N> INLINE void fw_widen_float16(float* to, const u16* from) {
#if __F16C__
  constexpr int each = fw_halves(N);
  UNROLLED
  for (int n = 0; n < N; n += each) fw_store_vector(to + n, fw_vector_from_float16(fw_load_vector<u16, each>(from + n)));
#else
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = fw_from_float16(from[n]);
#endif
}

// Two results are joined in a register. A load of a whole register from two stores would wait until they retire.
template <int N> INLINE void fw_narrow_float16(u16* to, const float* from) {
#if __F16C__
  constexpr int each = fw_halves(N);
  UNROLLED
  for (int n = 0; n < N; n += 2 * each) {
    fw_vector<u16, each> low, high;
    fw_vector<u16, 2 * each> pair;
    asm("vcvtps2ph $0, %1, %0" : "=x"(low) : "x"(fw_load_vector<float, each>(from + n)));
    if (n + each == N) return fw_store_vector(to + n, low);
    asm("vcvtps2ph $0, %1, %0" : "=x"(high) : "x"(fw_load_vector<float, each>(from + n + each)));
    if constexpr (each == 16) asm("vinserti64x4 $1, %2, %g1, %0" : "=v"(pair) : "v"(low), "v"(high));
    else asm("vinsertf128 $1, %2, %t1, %0" : "=x"(pair) : "x"(low), "x"(high));
    fw_store_vector(to + n, pair);
  }
#else
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = fw_to_float16(from[n]);
#endif
}

template <int N> INLINE void fw_round_lanes_float16(float* to, const float* from) {
#if __F16C__
  constexpr int each = fw_halves(N);
  UNROLLED
  for (int n = 0; n < N; n += each) fw_store_vector(to + n, fw_vector_round_float16(fw_load_vector<float, each>(from + n)));
#else
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = fw_round_float16(from[n]);
#endif
}

template <int N> INLINE void fw_widen_bfloat16(float* to, const u16* from) {
  constexpr int each = fw_width(N & -N);
  UNROLLED
  for (int n = 0; n < N; n += each) fw_store_vector(to + n, fw_load_vector<u32, each>(from + n) << 16);
}

// A NaN whose low 16 bits are zero needs no check, since nothing carries out of them.
INLINE float fw_round_unchecked_bfloat16(float x) {
  const u32 bits = fw_bitcast<u32>(x);
  return fw_bitcast<float>(bits + 0x7fffu + (bits >> 16 & 1) & 0xffff0000u);
}

// The hardware's conversion flushes subnormal numbers, so it takes only the vectors that have none.
template <int N> INLINE void fw_narrow_bfloat16(u16* to, const float* from) {
#if __AVX512BF16__ && __AVX512DQ__
  if constexpr (N % 16 == 0) {
    u16 subnormal = 0;
    UNROLLED
    for (int n = 0; n < N; n += 16) {
      u16 found;
      asm("vfpclassps $0x20, %1, %0" : "=k"(found) : "v"(fw_load_vector<float, 16>(from + n)));
      if (n == 0) subnormal = found;
      else asm("korw %1, %0, %0" : "+k"(subnormal) : "k"(found));
    }
    if (!fw_unlikely(subnormal)) {
      UNROLLED
      for (int n = 0; n < N; n += 32) {
        fw_vector<u16, 32> pair;
        const auto low = fw_load_vector<float, 16>(from + n), high = n + 16 < N ? fw_load_vector<float, 16>(from + n + 16) : low;
        asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pair) : "v"(low), "v"(high));
        __builtin_memcpy(to + n, &pair, n + 16 < N ? 64 : 32);
      }
      return;
    }
  }
#endif
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = fw_to_bfloat16(from[n]);
}

// Encodes in lanes of 32 bits, and narrows those last. A compiler would size its registers by the bytes.
template <int N, u8 ENCODE(float)> INLINE void fw_narrow_to_bytes(u8* to, const float* from) {
  u32 codes[N];
  #pragma omp simd
  for (int n = 0; n < N; ++n) codes[n] = ENCODE(from[n]);
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = codes[n];
}

template <int N> INLINE void fw_narrow_float8_e4m3fn(u8* to, const float* from) { fw_narrow_to_bytes<N, fw_to_float8_e4m3fn>(to, from); }

template <int N> INLINE void fw_narrow_float8_e5m2(u8* to, const float* from) { fw_narrow_to_bytes<N, fw_to_float8_e5m2>(to, from); }

// Whether a kernel's arrays would push its result out of the cache anyway. A small result is never worth a trip to
// memory, and neither is one on new pages, which the system clears in the cache.
extern "C" int mincore(u64 page, u64 bytes, u8* resident);
INLINE bool fw_streams(const void* result, i64 bytes, i64 arrays) {
#ifdef STREAM_BYTES
  u8 resident;
  const bool overflows = arrays >= STREAM_BYTES && 6 * bytes >= STREAM_BYTES;
  return overflows && mincore(((u64)result + bytes / 2) & -4096, 1, &resident) == 0 && resident & 1;
#else
  return false;
#endif
}

template <int N, class T> INLINE void fw_stream(T* to, const T* from, bool streams) {
#ifdef STREAM_BYTES
  constexpr int piece = fw_piece(64) ? 64 : 32;
  typedef typename fw_register<piece>::bytes bytes;
  if (streams) {
    for (int n = 0; n < N * sizeof(T) / piece; ++n) asm("vmovntdq %1, %0" : "=m"(((bytes*)to)[n]) : "x"(((const bytes*)from)[n]));
    return;
  }
#endif
  #pragma omp simd
  for (int n = 0; n < N; ++n) to[n] = from[n];
}

// Streamed stores are otherwise not ordered before the thread's end.
INLINE void fw_publish() {
#ifdef STREAM_BYTES
  asm volatile("sfence" ::: "memory");
#endif
}

// Calls work(thread, threads) on each thread of a team. This is what g++ makes of `omp parallel`. Written out, it lets
// clang++ use libgomp too, so that kernels share PyTorch's threads and obey torch.set_num_threads.
#ifdef THREADS
extern "C" void GOMP_parallel(void (*)(void*), void* data, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num(), omp_get_num_threads();
#endif
template <class Work> INLINE void fw_parallel(bool threaded, Work work) {
#ifdef THREADS
  if (threaded) return GOMP_parallel([](void* given) { (*(Work*)given)(omp_get_thread_num(), omp_get_num_threads()); }, &work, 0, 0);
#endif
  work(0, 1);
}

INLINE i32 fw_thread_count() {
#ifdef THREADS
  return omp_get_num_threads();  // which fw_parallel declares
#endif
  return 1;
}

// Each thread takes an equal run of the blocks.
template <bool STREAMS, class Block> INLINE void fw_share_static(bool threaded, i64 blocks, Block block) {
  fw_parallel(threaded && blocks > 1, [=](i64 thread, i64 threads) {
    const i64 each = blocks / threads, extra = blocks % threads, first = thread * each + fw_fewer(thread, extra);
    for (i64 number = first; number < first + each + (thread < extra); ++number) block(number);
    if (STREAMS) fw_publish();
  });
}

// Each thread takes the next block whenever it is free.
template <bool STREAMS, class Block> INLINE void fw_share_dynamic(bool threaded, i64 blocks, Block block) {
  struct alignas(64) { i64 count; } taken = {0};
  fw_parallel(threaded && blocks > 1, [=, &taken](i64, i64) {
    for (i64 number; (number = __atomic_fetch_add(&taken.count, 1, __ATOMIC_RELAXED)) < blocks;) block(number);
    if (STREAMS) fw_publish();
  });
}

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

// 2^x, but 0 below 2^-100, so that its products are seldom subnormal. Masks of bits leave the compiler no branch to make.
INLINE float fw_exp2_weight(float x) {
  const float shifted = x + (12582912.0f + 127), r = x - (shifted - (12582912.0f + 127));
  const float p = fw_polynomial(r, 1.0f, 0.6931472f, 0.24022648f, 0.05550329f, 0.009618374f, 0.0013399848f, 0.00015370705f);
  const u32 low = x < -100 ? ~0u : 0, high = x > 127 ? ~0u : 0;
  const u32 bits = fw_bitcast<u32>(p * fw_bitcast<float>(fw_bitcast<u32>(shifted) << 23));
  return fw_bitcast<float>(bits & ~(low | high) | high & 0x7f800000u);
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
