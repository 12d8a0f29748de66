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
// Zeros take the place of all but the first `live` bytes, or of all unless they are `wanted`.
#define COPY(level, rest, ...) \
  asm volatile("{ .reg .pred skips; setp.eq.u32 skips, %3, 0; cp.async." #level ".shared.global.L2::128B [%0], [%1], %2, " rest "; }" \
               ::"r"(in_shared(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(__VA_ARGS__) : "memory")
template <int BYTES, class Pointer> INLINE void copy_bytes(u32 to, Pointer from, u32 live) {
  if constexpr (BYTES == 16) COPY(cg, "%3", live);
  else COPY(ca, "%3", live);
}
template <int BYTES, class Pointer> INLINE void copy_whole(u32 to, Pointer from, u32 wanted) {
  if constexpr (BYTES == 16) COPY(cg, "skips", wanted);
  else COPY(ca, "skips", wanted);
}
// The address may lie beyond its array.
INLINE void fetch_soon(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Keeps the compiler from regrouping a sum, of which it could then compute no part ahead of the loop.
INLINE i32 as_it_is(i32 x) { asm("" : "+r"(x)); return x; }
INLINE i64 as_it_is(i64 x) { asm("" : "+l"(x)); return x; }
#if __CUDA_ARCH__ >= 900
INLINE void barrier_arrive_at(u32 barrier, u32 block) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(in_shared(barrier)), "r"(block) : "memory");
}
INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(barrier)), "r"(bytes) : "memory");
}
// Orders earlier accesses to shared memory by threads or cp.async before later ones by TMA or wgmma. Barriers do not.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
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
INLINE void barrier_expect(u32 barrier, u32) { barrier_arrive(barrier); }
template <int, int, class... Operands> void copy_box(const Operands&...);  // there is no copy engine
INLINE void fence_proxy_async() {}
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

// A warp parks a chunk of 16 rows of its totals in shared memory, and takes it up again along the rows. Pieces of 16
// bytes change places, so that neither meets a bank twice. Rounded totals leave room for several chunks.
template <class C> INLINE u32 fw_parked(u32 chunk, u32 product, u32 row, u32 column) {
  if constexpr (C::HELD_BYTES == 2) return (chunk % C::SLOTS * C::PRODUCTS + product) * 1024 + row * 64 + (column * 2 ^ (row & 6) << 3);
  const u32 byte = (product * C::CHUNK_WIDTH + column) * C::HELD_BYTES;
  return row * 256 + (byte ^ (byte >> 3 & 16) ^ (row & 3) << 5 ^ (row & 1) << 4);
}

struct fw_chunk {
  i32 number, top, left, next_top, next_left;  // the last one's next top is negative
  u32 parking;
};

template <class C, int COUNT, class Words> INLINE void fw_take(const fw_chunk& chunk, u32 product, u32 row, u32 column, Words& words) {
  constexpr int BYTES = COUNT * C::HELD_BYTES, PIECE = BYTES < 16 ? BYTES : 16;
#pragma unroll
  for (int piece = 0; piece < BYTES / PIECE; ++piece) {
    const u32 from = chunk.parking + fw_parked<C>(chunk.number, product, row, column + piece * PIECE / C::HELD_BYTES);
    if constexpr (PIECE == 2) {
      words[0] = on_chip<u16>(from);
    } else {
      const auto found = on_chip<fw_words<PIECE>>(from);
#pragma unroll
      for (int word = 0; word < PIECE / 4; ++word) words[piece * PIECE / 4 + word] = found.words[word];
    }
  }
}

// Registers cannot be indexed at run time, so each chunk has its own stores. All that follows them is one loop.
template <class C, int FIRST, int END> INLINE void fw_park(const typename C::Held& held, int chunk, u32 parking) {
  constexpr int ACROSS = C::WIDTH / C::CHUNK_WIDTH, MIDDLE = (FIRST + END) / 2;
  if constexpr (END - FIRST > 1) {
    if (chunk < MIDDLE) fw_park<C, FIRST, MIDDLE>(held, chunk, parking);
    else fw_park<C, MIDDLE, END>(held, chunk, parking);
  } else if constexpr (END - FIRST == 1) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < C::PRODUCTS * C::CHUNK_WIDTH; i += 8) {
      const int product = i / C::CHUNK_WIDTH, column = i % C::CHUNK_WIDTH;
      const auto* pairs = held[FIRST / ACROSS] + (product * C::WIDTH + FIRST % ACROSS * C::CHUNK_WIDTH + column) / 4;
      const u32 to = parking + fw_parked<C>(FIRST, product, lane / 4, column + lane % 4 * 2);
      on_chip<fw_words<2 * C::HELD_BYTES>>(to) = pairs[0];
      on_chip<fw_words<2 * C::HELD_BYTES>>(to + 8 * (C::HELD_BYTES == 2 ? 64 : 256)) = pairs[1];
    }
  }
}

// A consumer's tiles. Its totals become `held` pairs, whose epilogue goes chunk by chunk. If that is DEFERRED, a chunk
// follows each step of the next tile, while the tensor cores are busy. With TURNS, the other consumer keeps them busy.
template <class C, auto multiply, class Locate, class Gather, class Hold, class Ahead, class Finish>
INLINE void fw_consume(u32 consumer, u32 start, u32 stride, u32 tiles, const Locate& locate, const Gather& gather,
                       const Hold& hold, const Ahead& ahead, const Finish& finish) {
  constexpr int ACROSS = C::WIDTH / C::CHUNK_WIDTH, CHUNKS = C::BLOCKS * ACROSS, AT_ONCE = C::SLOTS < CHUNKS ? C::SLOTS : CHUNKS;
  const u32 lane = threadIdx.x % 32, warp = in_all_lanes(threadIdx.x / 32 % 4), seat = C::TURNS ? 0 : consumer;
  const u32 down = seat / C::ACROSS * C::BLOCKS * 64, right = seat % C::ACROSS * C::WIDTH;
  const u32 parking = C::PARKING + (consumer * 4 + warp) * 4096;
  // A thread that read a stage signals for itself, since racecheck does not follow a signal on another's behalf.
  // Where only the tensor cores read, one lane signals for its warp.
  const auto release = [&](u32 stage) {
    if constexpr (C::TMA && !C::WARPGROUPS) fence_proxy_async();  // TMA overwrites what this thread read
    __syncwarp();
    if (C::CLUSTER == 1 && lane < C::SIGNALS) barrier_arrive(C::EMPTY + 8 * stage);
    if (C::CLUSTER > 1 && lane < C::CLUSTER) barrier_arrive_at(C::EMPTY + 8 * stage, lane);
  };
  fw_ring ring = {0, 0};
  typename C::Totals totals = {};
  typename C::Held held;
  fw_tile owed, coming = locate(fw_least(start, tiles - 1));
  i32 chunk = 0, chunks = 0;
  const auto pay = [&] {
    if (chunk >= AT_ONCE) fw_park<C, AT_ONCE, CHUNKS>(held, chunk, parking);
    __syncwarp();
    const i32 top = owed.row + down + warp * 16, left = owed.column + right, next = chunk + 1;
    finish(owed, fw_chunk{chunk, top + chunk / ACROSS * 64, left + chunk % ACROSS * C::CHUNK_WIDTH,
                          next < chunks ? top + next / ACROSS * 64 : -1, left + next % ACROSS * C::CHUNK_WIDTH, parking});
    __syncwarp();
    chunk = next;
  };
  for (u32 number = start, count = 0; C::DEFERRED || number < tiles; number += stride, ++count) {
    const fw_tile tile = coming;
    const auto look_ahead = [&] { coming = locate(fw_least(number + stride, tiles - 1)); };
    const i32 steps = number < tiles && tile.last > tile.first ? (tile.last - tile.first + C::STEP - 1) / C::STEP : 0;
    if (C::TURNS && count % 2 != consumer) {
      ring = {(ring.stage + steps) % C::STAGES, ring.round ^ ((ring.stage + steps) / C::STAGES & 1)};
      look_ahead();
      continue;
    }
    const i32 top = tile.row + down + warp * 16, left = tile.column + right;
    if (!C::DEFERRED) ahead(tile, top, left);
    if (!C::DEFERRED || !C::LAG || (C::MAY_BE_EMPTY && !steps)) {
#pragma unroll
      for (int i = 0; i < C::BLOCKS * C::PRODUCTS * C::WIDTH / 2; ++i) totals[i % C::BLOCKS][i / C::BLOCKS] = 0;
    }
    if (C::TURNS) barrier_wait(C::TURN + 8 * consumer, (count / 2 + consumer + 1) & 1);
    u32 previous = 0;
#pragma unroll 1
    for (i32 step = 0; step < steps || (C::DEFERRED && chunk < chunks); ++step) {
      if (step < steps) {
        barrier_wait(C::FULL + 8 * ring.stage, ring.round);
        if constexpr (C::CP_ASYNC && C::WARPGROUPS) fence_proxy_async();  // wgmma reads what cp.async wrote
        multiply(totals, step > 0, ring.stage * C::STAGE_BYTES, down, warp, right);
        if (step >= C::LAG) release(C::LAG ? previous : ring.stage);
        previous = ring.stage, advance<C::STAGES>(ring);
      }
      if (C::DEFERRED && chunk < chunks) pay();
    }
    if (C::TURNS && lane == 0) barrier_arrive(C::TURN + 8 * (consumer ^ 1));
    gather(tile, top, left), look_ahead();  // while the last step is under way
    if (C::DEFERRED) ahead(tile, top, left);
    if constexpr (C::LAG) fw_settle<0>(totals);
    if (C::DEFERRED && number >= tiles) break;
    if (C::LAG && steps) release(previous);
    hold(tile, top, left, totals, held);
#pragma unroll
    for (int first = 0; first < AT_ONCE; ++first) fw_park<C, 0, AT_ONCE>(held, first, parking);
    owed = tile, chunk = 0, chunks = top < tile.end ? fw_least(C::BLOCKS, (tile.end - top + 63) / 64) * ACROSS : 0;
#pragma unroll 1
    while (!C::DEFERRED && chunk < chunks) pay();
  }
}

// A block is one warpgroup that loads the stages, and one or two that consume them. A cluster's blocks lie below each
// other, and each loads a share of the right factor for all.
//
// load(tile, first term, stage, barrier) fills a stage. hold(tile, top, left, totals, held) makes the pairs that are
// held, and finish(tile, chunk) stores a chunk's results. gather and ahead start the loads that those two need.
template <class C, auto multiply, class Locate, class Load, class... Epilogue>
INLINE void fw_product(u32 tiles, u32 blocks, const Locate& locate, const Load& load, const Epilogue&... epilogue) {
  const u32 group = in_all_lanes(threadIdx.x / 128), start = blockIdx.x / C::CLUSTER, stride = blocks / C::CLUSTER;
  if (threadIdx.x < C::STAGES) {
    barrier_start(C::FULL + 8 * threadIdx.x, C::ARRIVALS);
    barrier_start(C::EMPTY + 8 * threadIdx.x, (C::TURNS ? 1 : C::CONSUMERS) * 4 * C::SIGNALS * C::CLUSTER);
    if (threadIdx.x < 2) barrier_start(C::TURN + 8 * threadIdx.x, 4);
    publish_barriers();
  }
  if constexpr (C::CLUSTER > 1) fw_cluster_barrier();
  else __syncthreads();
  if (group > 0) {
    set_registers<C::CONSUMER_REGISTERS, true>();
    fw_consume<C, multiply>(group - 1, start, stride, tiles, locate, epilogue...);
  } else {
    set_registers<C::LOADER_REGISTERS, false>();
    if (C::ARRIVALS == 1 && threadIdx.x > 0) return;
    fw_ring ring = {0, 0};
    for (u32 number = start; number < tiles; number += stride) {
      const fw_tile tile = locate(number);
#pragma unroll 1
      for (i32 first = tile.first; first < tile.last; first += C::STEP, advance<C::STAGES>(ring)) {
        barrier_wait(C::EMPTY + 8 * ring.stage, ring.round ^ 1);
        load(tile, first, ring.stage * C::STAGE_BYTES, C::FULL + 8 * ring.stage);
      }
    }
    // The block must outlive its copies, and its neighbours' signals to it.
    for (int stage = 0; stage < C::STAGES * (C::CLUSTER > 1 || C::ARRIVALS > 1); ++stage, advance<C::STAGES>(ring))
      barrier_wait(C::EMPTY + 8 * ring.stage, ring.round ^ 1);
  }
}
