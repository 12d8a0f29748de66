// The intrinsics of kernel/intrinsics.py on a real GPU. The emulator has its own version of each.
extern __shared__ __align__(1024) u8 tile_memory[];
template <class T> INLINE T* fw_tile(i32 offset) { return (T*)(tile_memory + offset); }

INLINE u32 fw_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T> INLINE T fw_opaque(T x) {
  if constexpr (sizeof(T) == 4) asm("" : "+r"(x));
  else asm("" : "+l"(x));
  return x;
}

template <class T> INLINE T fw_from_lane(T x, i32 lane) { return __shfl_sync(0xffffffffu, x, lane); }

INLINE i32 fw_uniform(i32 x) { return fw_from_lane(x, 0); }

INLINE bool fw_elect() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

INLINE u32 fw_ballot(bool holds) { return __ballot_sync(0xffffffffu, holds); }

// A vote on each bit takes the same time for any values, while match.any is slow for distinct ones.
template <int BITS> INLINE u32 fw_match(u32 x) {
  u32 peers = ~0u, alike;
#pragma unroll
  for (int bit = 0; bit < BITS; ++bit) {
    asm volatile("{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0; vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"
                 : "=r"(alike) : "r"(x), "r"(1u << bit));
    peers &= alike;
  }
  return peers;
}

INLINE i32 fw_atomic_increment(i64* counter) { return atomicAdd((u32*)counter, 1); }

template <class T> INLINE T fw_fetch_add(T* to, T x) {
  if constexpr (sizeof(T) == 4) return atomicAdd((u32*)to, (u32)x);
  else return atomicAdd((u64*)to, (u64)x);
}

template <class T> INLINE i32 fw_popcount(T x) { return sizeof(T) == 8 ? __popcll(x) : __popc(x); }

template <class T> INLINE T fw_load_relaxed(const T* from) {
  u32 word;
  u64 words;
  if constexpr (sizeof(T) == 4) asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  else asm volatile("ld.relaxed.gpu.b64 %0, [%1];" : "=l"(words) : "l"(from) : "memory");
  return sizeof(T) == 4 ? fw_bitcast<T>(word) : fw_bitcast<T>(words);
}

template <class T> INLINE void fw_store_relaxed(T* to, T x) {
  if constexpr (sizeof(T) == 4) asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(to), "r"(fw_bitcast<u32>(x)) : "memory");
  else asm volatile("st.relaxed.gpu.b64 [%0], %1;" ::"l"(to), "l"(fw_bitcast<u64>(x)) : "memory");
}

INLINE void fw_spin() { __nanosleep(20); }

INLINE void fw_wait_for_flag(const i64* flag, i32 value) {
  asm volatile("{ .reg .pred waits; .reg .b32 seen; again: ld.acquire.gpu.b32 seen, [%0]; setp.ne.s32 waits, seen, %1; @waits bra again; }"
               "fence.proxy.async.global;" ::"l"(flag), "r"(value) : "memory");
}

INLINE void fw_set_flag(i64* flag, i32 value) {
  asm volatile("fence.proxy.async.global; st.release.gpu.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

template <int BYTES> INLINE void fw_bulk_load(void* to, const void* from, u64* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(fw_shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(fw_shared_address(barrier)) : "memory");
}

template <int BYTES> INLINE void fw_bulk_accumulate(void* to, const void* from, bool adds) {
#define BULK(instruction) \
  asm volatile(instruction " [%0], [%1], %2; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" \
               ::"l"(__cvta_generic_to_global(to)), "r"(fw_shared_address(from)), "n"(BYTES) : "memory")
  if (adds) BULK("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
  else BULK("cp.async.bulk.global.shared::cta.bulk_group");
}

INLINE void fw_warp_barrier() { __syncwarp(); }

template <int THREADS> INLINE void fw_named_barrier_wait(i32 number) { asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

template <int THREADS> INLINE void fw_named_barrier_arrive(i32 number) { asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

template <int COUNT, int MORE> INLINE void fw_set_registers() {
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <class T, int COUNT> INLINE void fw_fence_registers(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr ((T)0.5) asm volatile("" : "+f"(values[i])::"memory");
    else asm volatile("" : "+r"(values[i])::"memory");
  }
}

INLINE void fw_prefetch_anywhere(const void* address) { fw_prefetch(address); }

INLINE void fw_mbarrier_init(u64* barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(fw_shared_address(barrier)), "r"(count) : "memory");
}

INLINE void fw_mbarrier_arrive(u64* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(fw_shared_address(barrier)) : "memory");
}

INLINE void fw_mbarrier_arrive_remote(u64* barrier, u32 rank) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(fw_shared_address(barrier)), "r"(rank) : "memory");
}

INLINE void fw_mbarrier_expect_bytes(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(fw_shared_address(barrier)), "r"(bytes) : "memory");
}

INLINE void fw_mbarrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(fw_shared_address(barrier)) : "memory");
}

INLINE void fw_mbarrier_track_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(fw_shared_address(barrier)) : "memory");
}

INLINE void fw_mbarrier_wait(u64* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
#else
#define POLL "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1; @!ended nanosleep.u32 20;"
#endif
  asm volatile("{ .reg .pred ended; again: " POLL " @!ended bra again; }" ::"r"(fw_shared_address(barrier)), "r"(parity) : "memory");
}

template <int WORDS> INLINE void fw_store_remote(float* to, const float* x, u32 rank, u64* barrier) {
#define SEND(form, values) \
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;" \
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" form ".f32 [to], " values ", [barrier]; }" \
               ::"r"(fw_shared_address(to)), "r"(fw_shared_address(barrier)), "r"(rank), \
               "f"(x[0]), "f"(x[1 % WORDS]), "f"(x[2 % WORDS]), "f"(x[3 % WORDS]) : "memory")
  if constexpr (WORDS == 1) SEND("", "%3");
  else if constexpr (WORDS == 2) SEND(".v2", "{%3, %4}");
  else SEND(".v4", "{%3, %4, %5, %6}");
}

template <int BYTES, bool IS_PREFIX> INLINE void fw_cp_async(void* to, const void* from, u32 live) {
#define COPY(level, rest) \
  asm volatile("{ .reg .pred skips; setp.eq.u32 skips, %3, 0; cp.async." #level ".shared.global.L2::128B [%0], [%1], %2, " rest "; }" \
               ::"r"(fw_shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(live) : "memory")
  if constexpr (BYTES == 16 && IS_PREFIX) COPY(cg, "%3");
  else if constexpr (BYTES == 16) COPY(cg, "skips");
  else if constexpr (IS_PREFIX) COPY(ca, "%3");
  else COPY(ca, "skips");
}

INLINE void fw_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct __align__(64) TensorMap { u64 opaque[16]; };
INLINE void fw_prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Blackwell's consumer cards take a slow path for a destination in shared::cluster, and Hopper's first PTX has no other.
template <int RANK, int BLOCKS> INLINE void fw_tensor_copy(void* to, const TensorMap& map, u64* barrier, i32 a, i32 b, i32 c = 0, i32 d = 0, i32 e = 0) {
#if __CUDA_ARCH__ >= 1000
#define OWN_SPACE "cta"
#else
#define OWN_SPACE "cluster"
#endif
#define BOX(rank, at, space, form, mask) \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::" space ".global.mbarrier::complete_tx::bytes" form " [%0], [%1, {" at "}], [%2]" mask ";" \
               ::"r"(fw_shared_address(to)), "l"(&map), "r"(fw_shared_address(barrier)), "h"((u16)((1 << BLOCKS) - 1)), \
               "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory")
#define BOXES(rank, at) \
  if constexpr (RANK == rank && BLOCKS == 1) BOX(rank, at, OWN_SPACE, "", ""); \
  if constexpr (RANK == rank && BLOCKS > 1) BOX(rank, at, "cluster", ".multicast::cluster", ", %3");
  BOXES(2, "%4, %5") BOXES(3, "%4, %5, %6") BOXES(4, "%4, %5, %6, %7") BOXES(5, "%4, %5, %6, %7, %8")
}

// The coordinates are those of the first pixel's window, and the filter's offsets follow them.
template <int RANK, int BLOCKS> INLINE void fw_im2col_copy(void* to, const TensorMap& map, u64* barrier, i32 a, i32 b, i32 c, i32 d, i32 e = 0, i32 f = 0, i32 g = 0, i32 h = 0) {
  const i32 at[] = {a, b, c, d, e, f, g, h};
#define PIXELS(rank, coordinates, offsets, form, mask) \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" form " [%0], [%1, {" coordinates "}], [%2], {" offsets "}" mask ";" \
               ::"r"(fw_shared_address(to)), "l"(&map), "r"(fw_shared_address(barrier)), "h"((u16)((1 << BLOCKS) - 1)), \
               "r"(a), "r"(b), "r"(c), "r"(d), "r"(e), "h"((u16)at[RANK]), "h"((u16)at[RANK + 1]), "h"((u16)at[RANK + 2]) : "memory")
#define COLUMNS(rank, coordinates, offsets) \
  if constexpr (RANK == rank && BLOCKS == 1) PIXELS(rank, coordinates, offsets, "", ""); \
  if constexpr (RANK == rank && BLOCKS > 1) PIXELS(rank, coordinates, offsets, ".multicast::cluster", ", %3");
  COLUMNS(3, "%4, %5, %6", "%9") COLUMNS(4, "%4, %5, %6, %7", "%9, %10") COLUMNS(5, "%4, %5, %6, %7, %8", "%9, %10, %11")
}

INLINE void fw_mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void fw_mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void fw_mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

template <int TRANSPOSES> INLINE void fw_load_matrices(u32* words, i32 i, const void* row) {
#define MATRICES(form) asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                                    : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3]) : "r"(fw_shared_address(row)) : "memory")
  if constexpr (TRANSPOSES) MATRICES(".trans");
  else MATRICES("");
}

INLINE void fw_store_matrices(void* row, const u32* words, i32 i) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(fw_shared_address(row)), "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]) : "memory");
}

INLINE u32 fw_transpose_matrix(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

INLINE u32 fw_to_tf32(u32 x) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  return x;
}
