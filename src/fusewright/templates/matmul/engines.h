// A stage holds the left factor's rows, then each right factor's columns, with 128 bytes of terms for each. A factor
// that is TURNED has square blocks instead, in which a line is one term of as many rows or columns.
template <class C, bool TURNED> INLINE u32 fw_element(u32 place, u32 term) {
  return fw_swizzled(TURNED ? (place - place % C::STEP + term) * 128 + place % C::STEP * C::BYTES : place * 128 + term * C::BYTES);
}

// Until at most so many of the warpgroup's batches are unfinished.
#ifdef __CUDA_ARCH__
template <int LEFT, class Total, int BLOCKS, int COUNT> INLINE void fw_settle(Total (&totals)[BLOCKS][COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT * !LEFT; ++i) {  // so that no use of them moves above this
    if constexpr ((Total)0.5) asm volatile("" : "+f"(totals[i / COUNT][i % COUNT])::"memory");
    else asm volatile("" : "+r"(totals[i / COUNT][i % COUNT])::"memory");
  }
}
#endif

// Hopper's tensor cores read both factors from shared memory, and work on while the threads go ahead. So they
// LAG a step behind, and start the totals themselves.
#ifdef __CUDA_ARCH__
template <class C> INLINE void fw_by_warpgroups(typename C::Totals& totals, bool adds, u32 stage, u32 down, u32, u32) {
  const auto described = [](u32 offset, bool turned) {  // the swizzle; the steps to the next 8 lines and next block
    return 1ull << 62 | 64ull << 32 | (turned ? 512u : 1u) << 16 | (in_shared(offset) >> 4 & 0x3fff);
  };
  const u64 left = described(stage + down * 128, C::LEFT_TURNED), right = described(stage + C::ROWS * 128, C::RIGHT_TURNED);
  const auto batch = [&](typename C::Totals& sums) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
      for (int block = 0; block < C::BLOCKS; ++block)
        C::instruction(sums[block], left + block * 512 + quarter * (C::LEFT_TURNED ? 128 : 2),
                       right + quarter * (C::RIGHT_TURNED ? 128 : 2), (C::LAG && adds) || quarter);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    fw_settle<C::LAG>(sums);
  };
  if constexpr (C::LAG) {
    batch(totals);
  } else {  // they keep only about 14 bits of a sum of float8 products, so each step's goes into a true float32
    typename C::Totals sums;
    batch(sums);
    constexpr int COUNT = C::PRODUCTS * C::WIDTH / 2;
#pragma unroll
    for (int i = 0; i < C::BLOCKS * COUNT; ++i) totals[i / COUNT][i % COUNT] += sums[i / COUNT][i % COUNT];
  }
}
#endif

// The operands of one instruction, for 16 rows or columns: both halves of them, for both halves of the terms.
#ifdef __CUDA_ARCH__
template <class C, bool TURNED> INLINE void fw_fragment(typename C::Piece (&pieces)[4], u32 stage, u32 place, u32 quarter) {
  const u32 lane = threadIdx.x % 32, term = quarter * C::STEP / 4 + lane / 16 * C::STEP / 8;
  if constexpr (C::BYTES == 8) {
    pieces[0] = on_chip<double>(stage + fw_element<C, TURNED>(place + lane / 4, quarter * 4 + lane % 4));
    pieces[1] = on_chip<double>(stage + fw_element<C, TURNED>(place + lane / 4 + 8, quarter * 4 + lane % 4));
  } else {
    const u32 from = in_shared(stage + fw_element<C, TURNED>(place + (TURNED ? lane & 8 : lane % 16), term + TURNED * (lane % 8)));
#define MATRICES(form) asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                                    : "=r"(pieces[0]), "=r"(pieces[1]), "=r"(pieces[2]), "=r"(pieces[3]) : "r"(from) : "memory")
    if constexpr (TURNED) MATRICES(".trans");
    else MATRICES("");
  }
  if constexpr (C::BYTES == 4)
    for (u32& piece : pieces) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(piece) : "f"(__uint_as_float(piece)));
}
#endif

#ifdef __CUDA_ARCH__
template <class C> INLINE void fw_by_warps(typename C::Totals& totals, bool, u32 stage, u32 down, u32 warp, u32 right) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    typename C::Piece a[C::BLOCKS][4], b[4];
#pragma unroll
    for (int block = 0; block < C::BLOCKS; ++block) fw_fragment<C, C::LEFT_TURNED>(a[block], stage, down + block * 64 + warp * 16, quarter);
#pragma unroll
    for (int column = 0; column < C::PRODUCTS * C::WIDTH; column += 16) {
      fw_fragment<C, C::RIGHT_TURNED>(b, stage + (C::ROWS + column / C::WIDTH * C::COLUMNS) * 128, right + column % C::WIDTH, quarter);
#pragma unroll
      for (int i = 0; i < 2 * C::BLOCKS; ++i) C::instruction(totals[i / 2] + column / 2 + i % 2 * 4, a[i / 2], b[i % 2], b[i % 2 + 2]);
    }
  }
}
#endif

// Four terms of two rows or columns, which are `gap` apart.
template <class C, bool TURNED, int GAP> INLINE void fw_terms(float (&two)[2][4], u32 stage, u32 place, u32 term) {
  struct alignas(16) Four { float of[4]; };
  struct alignas(8) Pair { float of[2]; };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int which = i / 4, step = i % 4;
    if constexpr (!TURNED) two[which][step] = Four(on_chip<Four>(stage + fw_element<C, false>(place + which * GAP, term))).of[step];
    else if constexpr (GAP == 1) two[which][step] = Pair(on_chip<Pair>(stage + fw_element<C, true>(place, term + step))).of[which];
    else two[which][step] = on_chip<float>(stage + fw_element<C, true>(place + which * GAP, term + step));
  }
}

// True float32 has no tensor cores. Each thread has the totals that it would have with them.
template <class C> INLINE void fw_by_threads(typename C::Totals& totals, bool, u32 stage, u32 down, u32 warp, u32 right) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll 2
  for (int term = 0; term < C::STEP; term += 4) {
    float a[C::BLOCKS][2][4], b[2][4];
#pragma unroll
    for (int block = 0; block < C::BLOCKS; ++block) fw_terms<C, C::LEFT_TURNED, 8>(a[block], stage, down + block * 64 + warp * 16 + lane / 4, term);
#pragma unroll
    for (int column = 0; column < C::PRODUCTS * C::WIDTH; column += 8) {
      const u32 factor = stage + (C::ROWS + column / C::WIDTH * C::COLUMNS) * 128;
      fw_terms<C, C::RIGHT_TURNED, 1>(b, factor, right + column % C::WIDTH + lane % 4 * 2, term);
#pragma unroll
      for (int i = 0; i < 16 * C::BLOCKS; ++i) {
        const int step = i / (4 * C::BLOCKS), block = i / 4 % C::BLOCKS;
        float& total = totals[block][column / 2 + i % 4];
        total = fmaf(a[block][i % 4 / 2][step], b[i % 2][step], total);
      }
    }
  }
}
