// Shared memory is addressed by its bytes' offsets. In a line of 128 bytes, pieces of 16 change places by the line's
// number, as the copy engine and the tensor cores expect.
INLINE u32 fw_swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// What reaches the hardware. The emulator has its own version of each.
#ifdef __CUDA_ARCH__
struct __align__(64) Map { u64 opaque[16]; };
extern __shared__ __align__(1024) u8 tile_memory[];
INLINE u32 in_shared(u32 offset) { return __cvta_generic_to_shared(tile_memory) + offset; }
template <class V> INLINE V& on_chip(u32 offset) { return *(V*)(tile_memory + offset); }
INLINE void barrier_start(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(barrier)), "r"(count) : "memory");
}
INLINE void barrier_arrive(u32 barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(in_shared(barrier)) : "memory");
}
// Until the round of this parity has ended.
INLINE void barrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
#else
#define POLL "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1; @!ended nanosleep.u32 20;"
#endif
  asm volatile("{ .reg .pred ended; again: " POLL " @!ended bra again; }" ::"r"(in_shared(barrier)), "r"(parity) : "memory");
}
INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(in_shared(barrier)) : "memory");
}
// Zeros take the place of all but the first `live` bytes.
template <int BYTES, class Pointer> INLINE void copy_bytes(u32 to, Pointer from, u32 live) {
  const u64 source = __cvta_generic_to_global(from);
#define COPY(level) asm volatile("cp.async." #level ".shared.global.L2::128B [%0], [%1], %2, %3;" \
                                 ::"r"(in_shared(to)), "l"(source), "n"(BYTES), "r"(live) : "memory")
  if constexpr (BYTES == 16) COPY(cg);
  else COPY(ca);
}
#if __CUDA_ARCH__ >= 900
INLINE void barrier_arrive_at(u32 barrier, u32 block) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(in_shared(barrier)), "r"(block) : "memory");
}
INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(barrier)), "r"(bytes) : "memory");
}
INLINE void publish_to_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void fetch_map(const Map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
// One box of a tensor, to the same place in each of the cluster's first BLOCKS; with one, to this block.
template <int RANK, int BLOCKS> INLINE void copy_box(u32 to, const Map& map, u32 barrier, i32 a, i32 b, i32 c = 0, i32 d = 0, i32 e = 0) {
#define BOX(rank, at, form, mask) \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes" form " [%0], [%1, {" at "}], [%2]" mask ";" \
               ::"r"(in_shared(to)), "l"(&map), "r"(in_shared(barrier)), "h"((u16)((1 << BLOCKS) - 1)), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory")
#define BOXES(rank, at) \
  if constexpr (RANK == rank && BLOCKS == 1) BOX(rank, at, "", ""); \
  if constexpr (RANK == rank && BLOCKS > 1) BOX(rank, at, ".multicast::cluster", ", %3");
  BOXES(2, "%4, %5") BOXES(3, "%4, %5, %6") BOXES(4, "%4, %5, %6, %7") BOXES(5, "%4, %5, %6, %7, %8")
}
#else
INLINE void barrier_arrive_at(u32 barrier, u32) { barrier_arrive(barrier); }
INLINE void publish_to_engines() {}
INLINE void publish_barriers() {}
#endif
template <int COUNT, bool MORE> INLINE void set_registers() {
  if constexpr (COUNT > 0 && MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  if constexpr (COUNT > 0 && !MORE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
INLINE u32 in_all_lanes(u32 x) { return __shfl_sync(0xffffffffu, x, 0); }
#endif

template <int BYTES> struct alignas(BYTES) fw_words {
  u32 words[BYTES / 4];
};

// The stages are used in a circle. `round` is the parity of the laps so far.
struct fw_ring {
  u32 stage, round;
};
template <int STAGES> INLINE void advance(fw_ring& ring) {
  if (++ring.stage == STAGES) ring.stage = 0, ring.round ^= 1;
}

// A warp leaves 16 rows of its totals in lines of 256 bytes, and takes them up again along the rows. The pieces of a
// line change places, so that neither meets a bank twice.
INLINE u32 fw_parked(u32 row, u32 byte) { return row * 256 + (byte ^ (byte >> 3 & 16) ^ (row & 3) << 5 ^ (row & 1) << 4); }

template <int BYTES, class Words> INLINE void fw_take(u32 parking, u32 row, u32 byte, Words& words) {
  constexpr int PIECE = BYTES < 16 ? BYTES : 16;
#pragma unroll
  for (int piece = 0; piece < BYTES / PIECE; ++piece) {
    const auto found = on_chip<fw_words<PIECE>>(parking + fw_parked(row, byte + piece * PIECE));
#pragma unroll
    for (int word = 0; word < PIECE / 4; ++word) words[piece * PIECE / 4 + word] = found.words[word];
  }
}

template <int BYTES, class Words> INLINE void fw_put(u32 to, Words& words) {
  if constexpr (BYTES == 1) on_chip<u8>(to) = words[0];
  else if constexpr (BYTES == 2) on_chip<u16>(to) = words[0];
  else {
    fw_words<BYTES> all;
#pragma unroll
    for (int word = 0; word < BYTES / 4; ++word) all.words[word] = words[word];
    on_chip<fw_words<BYTES>>(to) = all;
  }
}

// Registers cannot be indexed at run time, so each chunk has its own stores. All that follows them is one loop.
template <class C, int CHUNK = 0> INLINE void fw_park(const typename C::Totals& totals, int chunk, u32 parking) {
  typedef typename C::Total Total;
  struct alignas(2 * sizeof(Total)) Pair { Total left, right; };
  constexpr int ACROSS = C::WIDTH / C::CHUNK_WIDTH;
  if (chunk == CHUNK || CHUNK + 1 == C::BLOCKS * ACROSS) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int column = 0; column < C::PRODUCTS * C::CHUNK_WIDTH; column += 8) {
      const int own = column / C::CHUNK_WIDTH * C::WIDTH + CHUNK % ACROSS * C::CHUNK_WIDTH + column % C::CHUNK_WIDTH;
      const Total* four = totals[CHUNK / ACROSS] + own / 2;
      const u32 to = parking + fw_parked(lane / 4, (column + lane % 4 * 2) * sizeof(Total));
      on_chip<Pair>(to) = {four[0], four[1]}, on_chip<Pair>(to + 8 * 256) = {four[2], four[3]};
    }
  } else if constexpr (CHUNK + 1 < C::BLOCKS * ACROSS) {
    fw_park<C, CHUNK + 1>(totals, chunk, parking);
  }
}

// A block is one warpgroup that loads the stages, and one or two that multiply them. Those share each tile, or with
// TURNS take tiles in turn, so that one's epilogue runs beside the other's sums. A cluster's blocks lie below each
// other, and each loads a share of the right factor for all.
//
// load(tile, first term, stage, barrier) fills a stage. ahead(tile, top, left) starts the loads of a chunk's epilogue,
// and finish(tile, top, left, next top, next left, parking) computes it and starts those of the next.
template <class C, auto multiply, class Locate, class Load, class Ahead, class Finish>
INLINE void fw_product(u32 tiles, u32 blocks, const Locate& locate, const Load& load, const Ahead& ahead, const Finish& finish) {
  constexpr u32 PARKING = C::STAGES * C::STAGE_BYTES, FULL = PARKING + C::CONSUMERS * 4 * 4096;
  constexpr u32 EMPTY = FULL + 8 * C::STAGES, TURN = EMPTY + 8 * C::STAGES;
  const u32 group = in_all_lanes(threadIdx.x / 128), lane = threadIdx.x % 32;
  const u32 start = blockIdx.x / C::CLUSTER, stride = blocks / C::CLUSTER;
  if (threadIdx.x < C::STAGES) {
    barrier_start(FULL + 8 * threadIdx.x, C::ARRIVALS);
    barrier_start(EMPTY + 8 * threadIdx.x, (C::TURNS ? 1 : C::CONSUMERS) * 4 * C::CLUSTER);
    if (threadIdx.x < 2) barrier_start(TURN + 8 * threadIdx.x, 4);
    publish_barriers();
  }
  if constexpr (C::CLUSTER > 1) fw_cluster_barrier();
  else __syncthreads();
  fw_ring ring = {0, 0};
  if (group == 0) {
    set_registers<C::LOADER_REGISTERS, false>();
    if (C::ARRIVALS > 1 || threadIdx.x == 0) {
      for (u32 number = start; number < tiles; number += stride) {
        const fw_tile tile = locate(number);
#pragma unroll 1
        for (i32 first = tile.first; first < tile.last; first += C::STEP, advance<C::STAGES>(ring)) {
          barrier_wait(EMPTY + 8 * ring.stage, ring.round ^ 1);
          load(tile, first, ring.stage * C::STAGE_BYTES, FULL + 8 * ring.stage);
        }
      }
      // The block must outlive its copies, and its neighbours' signals to it.
      for (int stage = 0; stage < C::STAGES * (C::CLUSTER > 1 || C::ARRIVALS > 1); ++stage, advance<C::STAGES>(ring))
        barrier_wait(EMPTY + 8 * ring.stage, ring.round ^ 1);
    }
  } else {
    set_registers<C::CONSUMER_REGISTERS, true>();
    const u32 consumer = group - 1, warp = in_all_lanes(threadIdx.x / 32 % 4), seat = C::TURNS ? 0 : consumer;
    const u32 down = seat / C::ACROSS * C::BLOCKS * 64, right = seat % C::ACROSS * C::WIDTH;
    const auto release = [&](u32 stage) {
      __syncwarp();
      if (C::CLUSTER == 1 && lane == 0) barrier_arrive(EMPTY + 8 * stage);
      if (C::CLUSTER > 1 && lane < C::CLUSTER) barrier_arrive_at(EMPTY + 8 * stage, lane);
    };
    for (u32 number = start, count = 0; number < tiles; number += stride, ++count) {
      const fw_tile tile = locate(number);
      const u32 steps = tile.last > tile.first ? (tile.last - tile.first + C::STEP - 1) / C::STEP : 0;
      if (C::TURNS && count % 2 != consumer) {
        ring = {(ring.stage + steps) % C::STAGES, ring.round ^ ((ring.stage + steps) / C::STAGES & 1)};
        continue;
      }
      const i32 top = tile.row + down + warp * 16, left = tile.column + right;
      ahead(tile, top, left);
      typename C::Totals totals = {};
      if (C::TURNS) barrier_wait(TURN + 8 * consumer, (count / 2 + consumer + 1) & 1);
      u32 previous = 0;
#pragma unroll 1
      for (u32 step = 0; step < steps; ++step, previous = ring.stage, advance<C::STAGES>(ring)) {
        barrier_wait(FULL + 8 * ring.stage, ring.round);
        multiply(totals, ring.stage * C::STAGE_BYTES, down, warp, right);
        if (step >= C::LAG) release(C::LAG ? previous : ring.stage);
      }
      if (C::TURNS && lane == 0) barrier_arrive(TURN + 8 * (consumer ^ 1));
      if constexpr (C::LAG) {
        fw_settle<0>(totals);
        if (steps) release(previous);
      }
      constexpr int ACROSS = C::WIDTH / C::CHUNK_WIDTH;
      const u32 parking = PARKING + (consumer * 4 + warp) * 4096;
#pragma unroll 1
      for (int chunk = 0; chunk < C::BLOCKS * ACROSS && top + chunk / ACROSS * 64 < tile.end; ++chunk) {
        const int next = chunk + 1;
        fw_park<C>(totals, chunk, parking);
        __syncwarp();
        finish(tile, top + chunk / ACROSS * 64, left + chunk % ACROSS * C::CHUNK_WIDTH,
               next < C::BLOCKS * ACROSS ? top + next / ACROSS * 64 : -1, left + next % ACROSS * C::CHUNK_WIDTH, parking);
        __syncwarp();
      }
    }
  }
}
