// The intrinsics of the CUDA back end's pipeline.h, for the host. Those that only affect speed do nothing.
#define fw_prefetch_anywhere(address)
#define fw_prefetch_tensor_map(map)
#define fw_fence_registers(registers)
#define fw_mma_begin()
#define fw_mma_commit()
#define fw_uniform(x) (x)
#define fw_elect() (machine->lane == 0)
#define fw_warp_barrier() machine->exchange(0, 0)
#define fw_proxy_fence() machine->fence_proxy_async()
#define fw_atomic_increment(counter) ((int)(counter)[0]++)
#define fw_load_relaxed(from) ((from)[0])
#define fw_store_relaxed(to, x) ((to)[0] = (x))
#define fw_spin() machine->fail(false, "waits for a block that has not started")

// A pointer into the shared memory that a template places itself.
template <class T> struct Tile {
  unsigned offset;
  T& operator[](int i) const { return *(T*)machine->access(offset + i * sizeof(T), sizeof(T), THREAD); }
  Tile operator+(int i) const { return {unsigned(offset + i * sizeof(T))}; }
  void* reach(int bytes, bool) const { return machine->access(offset, bytes, THREAD); }
};
typedef Tile<unsigned long long> Mbarrier;
template <class T> Tile<T> fw_tile(unsigned offset) { return {offset}; }
template <class T> Shared<T> fw_remote(Tile<T> own, int rank) { return {rank, (int)own.offset, 1, 0}; }
template <class T> unsigned fw_shared_address(Tile<T> pointer) { return pointer.offset; }

template <class T> T fw_from_lane(T x, int lane) { return __shfl_xor_sync(0, x, machine->lane ^ lane); }
template <class Pointer, class T> T fw_fetch_add(Pointer to, T x) { return (to[0] += x) - x; }
template <class T> int fw_popcount(T x) { return sizeof(T) == 8 ? __builtin_popcountll(x) : __builtin_popcount(x); }
template <int> void fw_named_barrier_wait(int) {}
template <int> void fw_named_barrier_arrive(int) {}
template <int, int> void fw_set_registers() {}
template <int> void fw_mma_wait() { fw_warp_barrier(); }

static inline unsigned long long fw_ballot(bool holds) {
  const unsigned long long* votes = machine->exchange(holds, 0);
  unsigned long long lanes = 0;
  for (int lane = 0; lane < machine->warp_size; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

template <int> unsigned long long fw_match(unsigned x) {
  const unsigned long long* values = machine->exchange(x, 0);
  unsigned long long lanes = 0;
  for (int lane = 0; lane < machine->warp_size; ++lane) lanes |= (unsigned long long)(values[lane] == x) << lane;
  return lanes;
}

static inline void fw_mbarrier_init(Mbarrier barrier, int count) { machine->start(barrier.offset, count); }
static inline void fw_mbarrier_arrive_remote(Mbarrier barrier, int rank) { machine->signal(rank, barrier.offset, 1, 0); }
static inline void fw_mbarrier_arrive(Mbarrier barrier) { fw_mbarrier_arrive_remote(barrier, machine->rank); }
static inline void fw_mbarrier_expect_bytes(Mbarrier barrier, int bytes) { machine->signal(machine->rank, barrier.offset, 1, bytes); }
static inline void fw_mbarrier_track_copies(Mbarrier barrier) { machine->track_copies(barrier.offset); }
static inline void fw_mbarrier_arrive_after_copies(Mbarrier barrier) { fw_mbarrier_track_copies(barrier), fw_mbarrier_arrive(barrier); }
static inline void fw_mbarrier_wait(Mbarrier barrier, unsigned parity) { machine->wait(barrier.offset, parity); }

template <int WORDS, class Floats> void fw_store_remote(Tile<float> to, Floats& x, int rank, Mbarrier barrier) {
  to.reach(4 * WORDS, true);  // which checks its bounds and its alignment
  __builtin_memcpy(machine->shared(rank, to.offset, 4, WORDS, true), &x[WORDS - 1] - (WORDS - 1), 4 * WORDS);
  machine->signal(rank, barrier.offset, 0, -4 * WORDS);
}

template <int BYTES, bool IS_PREFIX, class To, class From> void fw_cp_async(To to, From from, unsigned live) {
  void* place = __builtin_memset(machine->access(to.offset, BYTES, CP_ASYNC), 0, BYTES);
  // As compute-sanitizer counts it, the whole vector is read however few of its bytes are live.
  if (live) __builtin_memcpy(place, from.reach(BYTES, false), IS_PREFIX ? live : BYTES);
}

template <int, int BLOCKS, class To> void fw_tensor_copy(To to, const TensorMap& map, Mbarrier barrier, int a, int b, int c = 0, int d = 0, int e = 0) {
  for (int block = 0; block < BLOCKS; ++block) machine->copy(BLOCKS > 1 ? block : machine->rank, to.offset, map, barrier.offset, {a, b, c, d, e}, nullptr);
}

template <int RANK, int BLOCKS, class To> void fw_im2col_copy(To to, const TensorMap& map, Mbarrier barrier, int a, int b, int c, int d, int e = 0, int f = 0, int g = 0, int h = 0) {
  const int all[] = {a, b, c, d, e, f, g, h};
  for (int block = 0; block < BLOCKS; ++block)
    machine->copy(BLOCKS > 1 ? block : machine->rank, to.offset, map, barrier.offset, {a, b, c, RANK > 3 ? d : 0, RANK > 4 ? e : 0}, all + RANK);
}

template <int TRANSPOSES, class Words, class Row> void fw_load_matrices(Words& words, int i, Row row) {
  machine->load_matrices(&words[i + 3] - 3, row.offset, TRANSPOSES);
}

template <class Row, class Words> void fw_store_matrices(Row row, Words& words, int i) {
  const unsigned long long* rows = machine->exchange(row.offset, 0);
  for (int n = 0; n < 4; ++n) Tile<unsigned>{unsigned(rows[8 * n + machine->lane / 4])}[machine->lane % 4] = words[i + n];
}

static inline unsigned fw_transpose_matrix(unsigned word) {
  const int column = machine->lane / 4, shift = column % 2 * 16;
  const unsigned long long* words = machine->exchange(word, 0) + machine->lane % 4 * 8 + column / 2;
  return (words[0] >> shift & 0xffff) | words[4] >> shift << 16;
}

template <class Flag> void fw_wait_for_flag(Flag flag, int value) { machine->wait_for_flag((int*)&flag[0], value); }
template <class Flag> void fw_set_flag(Flag flag, int value) { machine->set_flag((int*)&flag[0], value); }

template <int BYTES, class From> void fw_bulk_load(Tile<float> to, From from, Mbarrier barrier) {
  for (int i = 0; i < BYTES / 4; i += 4) __builtin_memcpy(machine->access(to.offset + 4 * i, 16, TMA), (from + 4 * i / sizeof from[0]).reach(16, false), 16);
  machine->signal(machine->rank, barrier.offset, 0, -BYTES);
}

template <int BYTES, class To> void fw_bulk_accumulate(To to, Tile<float> from, bool adds) {
  for (int i = 0; i < BYTES / 4; i += 4) {
    float *sums = (float*)(to + 4 * i / sizeof to[0]).reach(16, true), *terms = (float*)machine->access(from.offset + 4 * i, 16, TMA);
    for (int n = 0; n < 4; ++n) sums[n] = adds ? sums[n] + terms[n] : terms[n];
  }
}

#define emulate_wgmma machine->wgmma
#define emulate_mma_sync(d, a_dtype, a, b_dtype, b) machine->mma_sync(d, {a_dtype, 0, a}, {b_dtype, 0, b})
