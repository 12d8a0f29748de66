// The hardware that a matmul's kernel uses, for the host.
#define __syncwarp() machine->shuffle(0, 0)
#define as_it_is(x) (x)
#define fetch_soon(address)
#define ENGINES (machine->engines)

template <class V> V& on_chip(unsigned offset) { return *(V*)ENGINES->access(offset, sizeof(V), THREAD); }
static void barrier_start(unsigned barrier, unsigned count) { ENGINES->start(barrier, count); }
static void barrier_arrive_at(unsigned barrier, unsigned block) { ENGINES->signal(block, barrier, 1, 0); }
static void barrier_arrive(unsigned barrier) { barrier_arrive_at(barrier, machine->rank); }
static void barrier_arrive_after_copies(unsigned barrier) { ENGINES->track_copies(barrier), barrier_arrive(barrier); }
static void barrier_expect(unsigned barrier, unsigned bytes) { ENGINES->signal(machine->rank, barrier, 1, bytes); }
static void barrier_wait(unsigned barrier, unsigned parity) { ENGINES->wait(barrier, parity); }
static void fence_proxy_async() { ENGINES->fence_proxy_async(); }
static void publish_barriers() {}
static void fetch_map(const Map&) {}
static unsigned in_all_lanes(unsigned x) { return x; }
template <int, bool> void set_registers() {}
template <int, class Totals> void fw_settle(Totals&) {}

template <int BYTES, class Pointer> void copy_bytes(unsigned to, Pointer from, unsigned live) {
  void* place = __builtin_memset(ENGINES->access(to, BYTES, CP_ASYNC), 0, BYTES);
  if (!live) return;
  from[BYTES / sizeof(from[0]) - 1];  // as compute-sanitizer counts it, however few bytes are live
  require_alignment((unsigned long long)&from[0], BYTES);
  __builtin_memcpy(place, &from[0], live);
}

template <int BYTES, class Pointer> void copy_whole(unsigned to, Pointer from, bool wanted) { copy_bytes<BYTES>(to, from, wanted * BYTES); }

template <int, int BLOCKS> void copy_box(unsigned to, const Map& map, unsigned barrier, int a, int b, int c = 0, int d = 0, int e = 0) {
  for (int block = 0; block < BLOCKS; ++block) ENGINES->copy(BLOCKS > 1 ? block : machine->rank, to, map, barrier, {a, b, c, d, e});
}

template <class C> void fw_by_warps(typename C::Totals& totals, bool adds, unsigned stage, unsigned down, unsigned warp, unsigned right) {
  const unsigned lane = threadIdx.x % 32;
  const Accessor reader = C::WARPGROUPS ? WGMMA : THREAD;
  if (C::LAG && !adds) __builtin_memset(totals, 0, sizeof totals);
  for (unsigned block = 0; block < C::BLOCKS; ++block)
    for (unsigned product = 0; product < C::PRODUCTS; ++product)
      ENGINES->multiply(totals[block] + product * C::WIDTH / 2, C::WIDTH,
                        {C::LEFT, stage, down + block * 64 + warp * 16 + lane / 4, C::LEFT_TURNED, reader},
                        {C::RIGHT, stage + (C::ROWS + product * C::COLUMNS) * 128, right + lane % 4 * 2, C::RIGHT_TURNED, reader}, 128);
}
#define fw_by_warpgroups fw_by_warps
