// A factor's tile is blocks of 128 bytes of each of its rows. A warp has 16 owned rows, and a thread two that are 8
// apart, with two neighbours in each 8 columns. So its scores are just the weights that it supplies for the next product.

// What reaches the hardware. The emulator has its own version of each.
#ifdef __CUDA_ARCH__
template <class T> INLINE T from_lane(T x, u32 lane) { return __shfl_sync(0xffffffffu, x, lane); }
INLINE u32 lanes_where(bool holds) { return __ballot_sync(0xffffffffu, holds); }
INLINE u32 next_ticket(i64* counter) { return atomicAdd((u32*)counter, 1); }
INLINE void barrier_await_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(in_shared(barrier)) : "memory");
}
INLINE void wait_for_turn(u32 group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory"); }
INLINE void give_turn(u32 group) { asm volatile("bar.arrive %0, 256;" ::"r"(group + 1) : "memory"); }
template <class C> INLINE void open_batch() {
  if constexpr (C::WARPGROUPS) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
template <class C> INLINE void close_batch() {
  if constexpr (C::WARPGROUPS) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <class C, int LEFT> INLINE void await_batches() {
  if constexpr (C::WARPGROUPS) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}
// No use of them moves across this.
template <int COUNT> INLINE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int COUNT> INLINE void pin(u32 (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}
#endif

// The swizzle, and the steps to the next 8 lines and to the next block.
#ifdef __CUDA_ARCH__
INLINE u64 fw_described(u32 offset, u32 lines) {
  return 1ull << 62 | 64ull << 32 | (lines ? lines * 8 : 1u) << 16 | (in_shared(offset) >> 4 & 0x3fff);
}
#endif

struct fw_halves_tile {
  static constexpr int BYTES = 2, STEP = 64;
  typedef u32 Piece;
};

// A product of float32 is three of TF32: of the high parts, and of each high part with the other low one. The tensor
// cores cut their sums short, so each small sum joins the total by a true addition.
#ifdef __CUDA_ARCH__
template <class C> INLINE void fw_add_products(float* totals, const u32* a, u32 b0, u32 b1) {
  if constexpr (C::BYTES == 2) {
    C::instruction(totals, a, b0, b1);
  } else {
    const auto high = [](u32 x) { return (x + 0x1000) & ~0x1fffu; };
    const auto low = [&](u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))); };
    const u32 highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])}, lows[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
    float sums[4] = {};
    C::instruction(sums, lows, high(b0), high(b1));
    C::instruction(sums, highs, low(b0), low(b1));
    C::instruction(sums, highs, high(b0), high(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += sums[i];
  }
}
#endif

// Each owned row times each streamed one, over DEPTH terms.
#ifdef __CUDA_ARCH__
template <class C, int DEPTH> INLINE void fw_score(float (&scores)[C::STEP / 2], u32 own, u32 streamed, u32 warp) {
  constexpr int PIECES = DEPTH * C::BYTES / 32;
  if constexpr (C::WARPGROUPS) {
    const u64 left = fw_described(own + warp / 4 * 64 * 128, 0), right = fw_described(streamed, 0);
#pragma unroll
    for (int at = 0; at < PIECES; ++at)
      C::instruction(scores, left + at / 4 * C::ROWS * 8 + at % 4 * 2, right + at / 4 * C::STEP * 8 + at % 4 * 2, at > 0);
  } else {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll(C::BYTES == 2 ? 4 : 1)
    for (int at = 0; at < PIECES; ++at) {
      u32 a[4], b[4];
      fw_fragment<fw_halves_tile, false>(a, own + at / 4 * C::ROWS * 128, warp * 16, at % 4);
#pragma unroll
      for (int column = 0; column < C::STEP; column += 16) {
        fw_fragment<fw_halves_tile, false>(b, streamed + at / 4 * C::STEP * 128, column, at % 4);
        fw_add_products<C>(scores + column / 2, a, b[0], b[2]);
        fw_add_products<C>(scores + column / 2 + 4, a, b[1], b[3]);
      }
    }
  }
}
#endif

// The weights times the streamed rows, which start the sums unless it `adds`.
#ifdef __CUDA_ARCH__
template <class C, int STREAM, int COUNT, int WORDS> INLINE void fw_weigh(float (&sums)[COUNT], u32 (&weights)[WORDS], u32 streamed, bool adds) {
  if constexpr (C::WARPGROUPS) {
    const u64 right = fw_described(streamed, C::STEP);
#pragma unroll
    for (int at = 0; at < C::STEP / 16; ++at) C::weigh(fw_number<STREAM>(), sums, weights + 4 * at, right + at * 128, adds || at);
  } else {
#pragma unroll
    for (float& sum : sums) sum = adds ? sum : 0;
#pragma unroll
    for (int at = 0; at < WORDS / 4; ++at) {
      const u32* own = weights + 4 * at;
#pragma unroll
      for (int column = 0; column < 2 * COUNT; column += 32 / C::BYTES) {
        u32 b[4];
        const u32 block = streamed + column * C::BYTES / 128 * C::STEP * 128, lane = threadIdx.x % 32;
        if constexpr (C::BYTES == 2) {
          fw_fragment<fw_halves_tile, true>(b, block + at / 4 * 64 * 128, column % 64, at % 4);
          fw_add_products<C>(sums + column / 2, own, b[0], b[2]);
          fw_add_products<C>(sums + column / 2 + 4, own, b[1], b[3]);
        } else {  // the terms may come in any order, so a thread's neighbours stand for those that are 4 apart
          const u32 a[4] = {own[0], own[2], own[1], own[3]}, first = (8 * at + lane % 4 * 2) * 128 + (column % 32 + lane / 4) * 4;
          fw_add_products<C>(sums + column / 2, a, on_chip<u32>(block + fw_swizzled(first)), on_chip<u32>(block + fw_swizzled(first + 128)));
        }
      }
    }
  }
}
#endif
