// A thread's two rows while their tile runs.
template <class C> struct fw_state {
  float peak[2], total[2], folds[2][C::FOLDS + !C::FOLDS];
};

template <class C> INLINE float fw_among_four(float x, int fold) {
#pragma unroll
  for (int bit = 0; bit < 2; ++bit) x = fold < 0 ? x + fw_shuffle(x, bit) : C::fold(fold, x, fw_shuffle(x, bit));
  return x;
}

// One row of a weighted sum. If it is VECTORS of 16-bit numbers, four lanes trade pairs until each has 8 neighbours.
template <class C, int STREAM, int COUNT, class Pointer>
INLINE void fw_store_row(Pointer array, const float (&sums)[COUNT], int half, bool stores, const typename C::Spot& at) {
  constexpr int SIZE = STREAM ? C::SIZES1 : C::SIZES0, VECTORS = STREAM ? C::VECTORS1 : C::VECTORS0;
  const u32 lane = threadIdx.x % 4;
  const Pointer to = array + at.offsets[STREAM];
  const auto value = [&](int group, int second) INLINED { return sums[group * 4 + half * 2 + second] * at.values[STREAM]; };
  if constexpr (VECTORS && sizeof(to[0]) == 2) {
#pragma unroll
    for (int first = 0; first < SIZE / 8; first += 4) {
      u32 words[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + i < SIZE / 8) words[i] = C::paired(fw_number<STREAM>(), value(first + i, 0), value(first + i, 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int bit = i / 2, low = bit ? i % 2 : i % 2 * 2, high = low + (1 << bit);
        const u32 other = fw_shuffle(lane >> bit & 1 ? words[low] : words[high], bit);
        words[low] = lane >> bit & 1 ? other : words[low], words[high] = lane >> bit & 1 ? words[high] : other;
      }
#pragma unroll
      for (u32& word : words) word = at.kept ? word : 0;
      if (stores && (first + 4 <= SIZE / 8 || first + lane < SIZE / 8)) fw_store<16>(to + (first + lane) * 8, words, 0);
    }
  } else {
#pragma unroll
    for (int group = 0; group < (SIZE + 7) / 8; ++group) {
      const float pair[2] = {at.kept ? value(group, 0) : 0, at.kept ? value(group, 1) : 0};
      const i32 column = group * 8 + lane * 2;
      if constexpr (VECTORS) {
        if (stores) fw_write(to + column, uint2{fw_bitcast<u32>(pair[0]), fw_bitcast<u32>(pair[1])});
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          if (stores && column + i < SIZE) to[(column + i) * at.strides[STREAM]] = C::rounded(fw_number<STREAM>(), pair[i]);
      }
    }
  }
}

// Turns a step's logits into weights below the new peak, and gives what the older sums are to be multiplied by.
template <class C> INLINE void fw_soften(float (&scores)[C::STEP / 2], fw_state<C>& state, float gain, float (&fading)[2]) {
  float tops[4] = {state.peak[0], scores[1], state.peak[1], scores[3]}, bases[2], shifts[2];
#pragma unroll
  for (int i = 0; i < C::STEP / 2; ++i) tops[i % 4] = i == 1 || i == 3 ? tops[i] : fw_max(tops[i % 4], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float top = fw_max(tops[2 * half], tops[2 * half + 1]);
    top = fw_max(top, fw_shuffle(top, 0)), top = fw_max(top, fw_shuffle(top, 1));
    bases[half] = top == fw_bitcast<float>(0xff800000u) ? 0 : top, shifts[half] = bases[half] * -gain;
    fading[half] = fw_rough_exp2((state.peak[half] - bases[half]) * gain), state.peak[half] = top;
  }
  // One fma scales a logit and subtracts the peak, unless the scaled peak's own rounding would show.
  if (C::BYTES == 4 || __builtin_expect(fabsf(shifts[0]) + fabsf(shifts[1]) > 1024, 0)) {
#pragma unroll
    for (int i = 0; i < C::STEP / 2; ++i) scores[i] -= bases[i / 2 % 2];
    shifts[0] = shifts[1] = 0;
    pin(scores);
  }
  float sums[2] = {state.total[0] * fading[0], state.total[1] * fading[1]};
#pragma unroll
  for (int i = 0; i < C::STEP / 2; ++i) sums[i / 2 % 2] += scores[i] = fw_rough_exp2(fmaf(scores[i], gain, shifts[i / 2 % 2]));
  state.total[0] = sums[0], state.total[1] = sums[1];
}

template <class C, int WORDS> INLINE void fw_pack(u32 (&weights)[WORDS], const float (&values)[C::STEP / 2]) {
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    if constexpr (C::BYTES == 2) weights[i] = C::paired(fw_number<2>(), values[2 * i], values[2 * i + 1]);
    else weights[i] = fw_bitcast<u32>(values[i]);
  }
}

// The steps of all of a block's tiles are one stream. With LAG, a step's weights are multiplied during the next step's
// arithmetic, even if that is of another tile. With TURNS, the warpgroups start their products one after the other.
template <class C, class Maths, class Arrays> INLINE void fw_attend(u32 warp, const Maths& maths, const Arrays& arrays) {
  constexpr int COUNT = C::STEP / 2, GROUPS = C::WARPS / 4;
  // The scores do not need V, so a step waits for it only before P V. But if wgmma reads what cp.async wrote, a fence
  // must follow each wait. With LAG, the last step's V is then awaited with this step's K, and one fence serves both.
  constexpr bool AWAITS_V = C::WEIGHS1 && C::PRODUCTS == 1, FENCES = C::WARPGROUPS && C::CP_ASYNC_STREAMS;
  const u32 lane = threadIdx.x % 32, row = warp * 16 + lane / 4, group = warp / 4;
  float scores[COUNT], slopes[COUNT], values[2][COUNT], fading[2];
  float sums0[C::WEIGHS0 ? C::DEPTHS0 / 2 : 1] = {}, sums1[C::WEIGHS1 ? C::DEPTHS1 / 2 : 1] = {};
  u32 weights0[COUNT * C::BYTES / 4] = {}, weights1[COUNT * C::BYTES / 4] = {};
  typename C::Spot rows[2];
  fw_state<C> state = {}, done;
  fw_rows tile;
  fw_ring ring = {0, 0}, owned = {0, 0}, behind = {0, 0};
  u32 count = 0;
  maths(fw_number<GAIN>(), rows[0]);
  const float gain = rows[0].gain * 1.44269504f;

  // A thread that read a stage signals for itself, since racecheck does not follow a signal on another's behalf.
  const auto release = [&](int which, u32 stage, bool all) INLINED {
    if (fw_reads_tma<C>(which)) fence_proxy_async();  // TMA overwrites what this thread read
    if (all || !C::WARPGROUPS || lane == 0) barrier_arrive(fw_empty<C>(which, stage));
  };
  const auto await_v = [&](const fw_ring& from) INLINED {
    if constexpr (AWAITS_V) barrier_wait(fw_full<C>(SECOND_STREAM, from.stage), from.round);
    if constexpr (AWAITS_V && FENCES) fence_proxy_async();
  };
  const auto weigh = [&](const fw_ring& from, bool adds) INLINED {
    if constexpr (C::WEIGHS0) pin(sums0), pin(weights0);
    if constexpr (C::WEIGHS1) pin(sums1), pin(weights1);
    open_batch<C>();
    if constexpr (C::WEIGHS1) fw_weigh<C, 1>(sums1, weights1, fw_tile_at<C, 3>(from.stage), adds);
    if constexpr (C::WEIGHS0) fw_weigh<C, 0>(sums0, weights0, fw_tile_at<C, 2>(from.stage), adds);
    close_batch<C>();
  };
  const auto settle = [&](const fw_ring& from, bool releases) INLINED {
    await_batches<C, 0>();
    if constexpr (C::WEIGHS0) pin(sums0);
    if constexpr (C::WEIGHS1) pin(sums1);
    if (C::WEIGHS0 && releases) release(FIRST_STREAM, from.stage, fw_is_read<C>);
    if (C::WEIGHS1 && releases) release(SECOND_STREAM, from.stage, false);
  };
  const auto fade = [&]() INLINED {
#pragma unroll
    for (int i = 0; i < C::DEPTHS1 / 2 * C::SOFTMAX * C::WEIGHS1; ++i) sums1[i] *= fading[i / 2 % 2];
  };
  const auto finish = [&](u32 number, const fw_state<C>& of) INLINED {
    const fw_rows ended = on_chip<fw_record>(fw_record_at<C>(number)).tile;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      typename C::Spot at;
      at.peak = of.peak[half], at.total = C::SOFTMAX ? fw_among_four<C>(of.total[half], -1) : 0;
#pragma unroll
      for (int fold = 0; fold < C::FOLDS; ++fold) at.folds[fold] = fw_among_four<C>(of.folds[half][fold], fold);
      const bool stores = fw_finish_row<C>(at, ended, row + 8 * half, lane % 4 == 0, maths);
      if constexpr (C::WEIGHS0) fw_store_row<C, 0>(arrays(fw_number<4>()), sums0, half, stores, at);
      if constexpr (C::WEIGHS1) fw_store_row<C, 1>(arrays(fw_number<5>()), sums1, half, stores, at);
    }
  };

  if (C::TURNS && group == GROUPS - 1) give_turn(0);
  bool begins = true, began = true;  // whether this step, and the one before it, is the first of its tile
  for (fw_note note = {0, 0}; !(note.flags & ENDS_ALL); behind = ring, advance<C::STAGES>(ring)) {
    if (begins) barrier_wait(fw_full<C>(OWNED, owned.stage), owned.round);
    barrier_wait(fw_full<C>(FIRST_STREAM, ring.stage), ring.round);
    if (C::PRODUCTS > 1) barrier_wait(fw_full<C>(SECOND_STREAM, ring.stage), ring.round);
    if constexpr (AWAITS_V && FENCES && C::LAG) await_v(behind);
    else if (FENCES || (C::WARPGROUPS && C::CP_ASYNC_OWNED && begins)) fence_proxy_async();
    if (C::TURNS) wait_for_turn(group);
    open_batch<C>();
    fw_score<C, C::DEPTHS0>(scores, fw_tile_at<C, 0>(owned.stage), fw_tile_at<C, 2>(ring.stage), warp);
    if constexpr (C::PRODUCTS > 1) fw_score<C, C::DEPTHS1>(slopes, fw_tile_at<C, 1>(owned.stage), fw_tile_at<C, 3>(ring.stage), warp);
    close_batch<C>();
    if constexpr (C::LAG && !FENCES) await_v(behind);
    if constexpr (C::LAG) weigh(behind, !began);  // the very first has no weights, and its sums are dropped
    if (C::TURNS) give_turn((group + 1) % GROUPS);
    if (lane == 0) note = on_chip<fw_note>(C::NOTES + 8 * ring.stage);
    note = {from_lane(note.start, 0), from_lane(note.flags, 0)};
    if (begins) {
      tile = on_chip<fw_record>(fw_record_at<C>(count++)).tile, done = state, state = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool is_live = fw_own<C>(rows[half], tile, row + 8 * half) < tile.sequence.length;
        if (half == 0) maths(fw_number<WHOLE>(), rows[0]);
        rows[half].row = {}, state.peak[half] = fw_bitcast<float>(0xff800000u);
        if (is_live) maths(fw_number<ROW>(), rows[half]);
      }
    }
    await_batches<C, C::LAG>();
    pin(scores);
    if constexpr (C::PRODUCTS > 1) pin(slopes);
    if (note.flags & ENDS_TILE) release(OWNED, owned.stage, true), advance<C::OWNED_STAGES>(owned);
    if (!C::WEIGHS0 && !fw_is_read<C>) release(FIRST_STREAM, ring.stage, false);
    if (!C::WEIGHS1 && C::STREAMS > 1) release(SECOND_STREAM, ring.stage, false);

    const auto spot = [&](int i, bool tests) INLINED {
      const int half = i / 2 % 2, column = i / 4 * 8 + i % 2;
      const i32 first = note.start + lane % 4 * 2;
      typename C::Spot at = rows[half];
      // Written so, the compiler sees which places differ in that one bit, and they share their random numbers.
      const i32 place = fw_own_at<C>(at, tile, (tile.row + row) & ~8 | 8 * half);
      fw_streamed<C>(at, tile, (u32)note.flags / FLAGS, C::RANDOM ? (first + (column & ~8)) & ~8 | column & 8 : first + column);
      at.whole = rows[0].whole, at.score = at.weight = scores[i], at.slope = C::PRODUCTS > 1 ? slopes[i] : 0;
      at.stage = C::ARRAYS + ring.stage * C::ARRAY_BYTES, at.line = row, at.term = i;
      if constexpr (C::HAS_COLUMNS) at.column = fw_column_of<C>(ring.stage, i / 4, i % 2);
      if (tests) {
        maths(fw_number<MASK>(), at);
        const i32 last = place < tile.sequence.length ? fw_least(place + tile.sequence.high, tile.sequence.other - 1) : -1;
        at.kept &= (column <= last - first) & (!C::HAS_LOW || column >= place + tile.sequence.low - first);
      }
      return at;
    };
    if constexpr (C::SOFTMAX) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        auto at = spot(i, C::TESTS);
        maths(fw_number<LOGIT>(), at), scores[i] = at.score;
      }
      if (note.flags & IS_CUT) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) scores[i] = spot(i, true).kept ? scores[i] : fw_bitcast<float>(0xff800000u);
        pin(scores);
      }
      fw_soften<C>(scores, state, gain, fading);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      auto at = spot(i, C::TESTS);
#pragma unroll
      for (int fold = 0; fold < C::FOLDS; ++fold) at.folds[fold] = state.folds[i / 2 % 2][fold];
      maths(fw_number<VALUES>(), at);
#pragma unroll
      for (int fold = 0; fold < C::FOLDS; ++fold) state.folds[i / 2 % 2][fold] = at.folds[fold];
      if constexpr (C::WEIGHS0) values[0][i] = at.values[0];
      if constexpr (C::WEIGHS1) values[1][i] = at.values[1];
    }
    if (C::SOFTMAX && fw_is_read<C>) release(FIRST_STREAM, ring.stage, true);

    if constexpr (C::LAG) {
      if constexpr (C::WEIGHS0) pin(values[0]);
      if constexpr (C::WEIGHS1) pin(values[1]);
      const bool follows = count > 1 || !begins;
      settle(behind, follows);
      if (begins && follows) finish(count - 2, done);
    }
    fade();
    if constexpr (C::WEIGHS0) fw_pack<C>(weights0, values[0]);
    if constexpr (C::WEIGHS1) fw_pack<C>(weights1, values[1]);
    if (!C::SOFTMAX && note.flags & IS_CUT) {
#pragma unroll
      for (int i = 0; i < COUNT; i += 4 / C::BYTES) {
        const u32 bits = C::BYTES == 4 ? -spot(i, true).kept : (spot(i, true).kept ? 0xffff : 0) | (spot(i + 1, true).kept ? 0xffff0000 : 0);
        if constexpr (C::WEIGHS0) weights0[i * C::BYTES / 4] &= bits;
        if constexpr (C::WEIGHS1) weights1[i * C::BYTES / 4] &= bits;
      }
      if constexpr (C::WEIGHS0) pin(weights0);
      if constexpr (C::WEIGHS1) pin(weights1);
    }
    if (!C::SOFTMAX && !C::WEIGHS0 && fw_is_read<C>) release(FIRST_STREAM, ring.stage, true);
    if constexpr (!C::LAG) {
      await_v(ring), weigh(ring, !begins), settle(ring, true);
      if (note.flags & ENDS_TILE) finish(count - 1, state);
    }
    began = begins, begins = note.flags & ENDS_TILE;
  }
  if constexpr (C::LAG) await_v(behind), weigh(behind, !began), settle(behind, false), finish(count - 1, state);
}

// A block is the warps that attend, and one that feeds them. On Hopper, the rest of its warpgroup gives up registers.
template <class C, class Counter, class Maths, class Arrays, class Maps>
INLINE void fw_sweep(const fw_layers& layers, u32 blocks, Counter counter, const Maths& maths, const Arrays& arrays, const Maps& maps) {
  const u32 warp = in_all_lanes(threadIdx.x / 32), ring = threadIdx.x / C::STAGES;
  if (ring <= SECOND_STREAM) {
    const bool all = !C::WARPGROUPS || ring == OWNED || (ring == FIRST_STREAM && fw_is_read<C>);
    barrier_start(fw_full<C>(0, threadIdx.x), 32), barrier_start(fw_empty<C>(0, threadIdx.x), C::WARPS * (all ? 32 : 1));
    publish_barriers();
  }
  __syncthreads();
  if (warp < C::WARPS) {
    set_registers<C::REGISTERS, true>();
    fw_attend<C>(warp, maths, arrays);
  } else {
    set_registers<C::FEEDER_REGISTERS, false>();
    if (warp == C::WARPS) fw_feed<C>(layers, blocks, counter, maths, arrays, maps);
  }
}
