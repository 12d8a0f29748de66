// The hardware that an attention's kernel uses besides a matmul's, for the host. Turns only matter for speed.
template <class T> T from_lane(T x, unsigned lane) { return __shfl_xor_sync(0, x, threadIdx.x % 32 ^ lane); }
static unsigned lanes_where(bool holds) {
  unsigned lanes = holds << threadIdx.x % 32;
  for (int other = 1; other < 32; other *= 2) lanes |= __shfl_xor_sync(0, lanes, other);
  return lanes;
}
static unsigned next_ticket(long long* counter) { return (*counter)++; }
static void barrier_await_copies(unsigned barrier) { ENGINES->track_copies(barrier); }
static void wait_for_turn(unsigned) {}
static void give_turn(unsigned) {}
template <class C> void open_batch() {}
template <class C> void close_batch() {}
template <class C, int> void await_batches() { __syncwarp(); }
template <class Values> void pin(Values&) {}

template <class C, int DEPTH> void fw_score(float (&scores)[C::STEP / 2], unsigned own, unsigned streamed, unsigned warp) {
  const unsigned lane = threadIdx.x % 32, line = 128 / C::BYTES;
  const Accessor reader = C::WARPGROUPS ? WGMMA : THREAD;
  __builtin_memset(scores, 0, sizeof scores);
  for (unsigned first = 0; first < DEPTH; first += line)
    ENGINES->multiply(scores, C::STEP, {C::DTYPE, own + first / line * C::ROWS * 128, warp * 16 + lane / 4, false, reader},
                      {C::DTYPE, streamed + first / line * C::STEP * 128, lane % 4 * 2, false, reader}, DEPTH - first);
}

template <class C, int, int COUNT, int WORDS> void fw_weigh(float (&sums)[COUNT], unsigned (&weights)[WORDS], unsigned streamed, bool adds) {
  unsigned all[4][WORDS];
  for (unsigned other = 0; other < 4; ++other)
    for (int word = 0; word < WORDS; word += 2) {
      const auto two = *(unsigned long long*)(weights + word);
      *(unsigned long long*)(all[threadIdx.x % 4 ^ other] + word) = other ? __shfl_xor_sync(0, two, other) : two;
    }
  if (!adds) __builtin_memset(sums, 0, sizeof sums);
  ENGINES->weigh(sums, 2 * COUNT, all, C::STEP, {C::DTYPE, streamed, threadIdx.x % 4 * 2, true, C::WARPGROUPS ? WGMMA : THREAD});
}
