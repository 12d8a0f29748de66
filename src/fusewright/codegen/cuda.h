#define INLINE __device__ __forceinline__
#ifdef ALL_REGISTERS  // defined when the compiler would otherwise spill, to fit more blocks
#define BLOCKS , 1
#else
#define BLOCKS
#endif
#ifdef __CUDA_ARCH__  // here and below, the emulator has versions that check each access
template <class T> using Global = T* __restrict__;
template <class T, int N> using Private = T[N];
#endif

template <class To, class From> INLINE To fw_bitcast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) u8 shared_memory[];
template <class T, int N> INLINE T* fw_shared(int start) { return (T*)(shared_memory + start); }
#endif

#ifdef __CUDA_ARCH__
template <class T> INLINE T* fw_remote(T* own, int block) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(block));
  return theirs;
}
#endif

#ifdef __CUDA_ARCH__
INLINE void fw_cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
#endif

#ifdef __CUDA_ARCH__
template <class V, class T> INLINE V fw_read(T* from) { return *(const V*)from; }
#endif

#ifdef __CUDA_ARCH__
template <class V, class T> INLINE void fw_write(T* to, V x) { *(V*)to = x; }
#endif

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

template <int BYTES, class Pointer, class Words> INLINE void fw_store(Pointer to, Words& words, int i) {
  if constexpr (BYTES == 16) fw_write(to, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
  else if constexpr (BYTES == 8) fw_write(to, uint2{words[i], words[i + 1]});
  else fw_write(to, words[i]);
}

INLINE void fw_atomic_max(i64* to, i64 x) { atomicMax(to, x); }

INLINE void fw_atomic_add(i64* to, i64 x) { atomicAdd((u64*)to, (u64)x); }

INLINE u8 fw_check(u8 ok, const char* message) {
  if (!ok) __assertfail(message, "fusewright", 0, "kernel", 1);
  return ok;
}
