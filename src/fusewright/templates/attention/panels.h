// `count` rows of the left factor times `terms` rows of the right one, each of which has a panel's columns.
template <int DOWN, int ALONG>
INLINE void fw_multiply_rows(const float* left, const float* right, i64 count, i64 terms, float* totals, bool first, fw_wishes& wishes) {
  constexpr int COLUMNS = fw_panel<float>::COLUMNS;
  for (i64 row = 0, strip; row < count; row += strip) {
    strip = count - row >= PANEL_ROWS && count - row != 8 ? PANEL_ROWS : count - row >= 4 ? 4 : 1;
    const auto multiply = strip == PANEL_ROWS ? fw_multiply_panel<PANEL_ROWS, DOWN, ALONG, float, float>
                          : strip > 1         ? fw_multiply_panel<4, DOWN, ALONG, float, float>
                                              : fw_multiply_panel<1, DOWN, ALONG, float, float>;
    multiply(left + row * DOWN, right, terms, totals + row * COLUMNS, COLUMNS, first, wishes);
  }
}

// A factor's row as floats that lie `gap` apart, or zeros.
template <class C, int SLOT, class Maths> INLINE void fw_widen_row(typename C::Spot at, bool is_live, float* __restrict__ to, int gap, const Maths& maths) {
  constexpr int SIZE = SLOT % 2 ? C::SIZES1 : C::SIZES0;
  if (!is_live) {
    for (int column = 0; column < SIZE; ++column) to[column * gap] = 0;
    return;
  }
  maths(fw_number<LOCATE + SLOT>(), at);
#pragma omp simd
  for (int column = 0; column < SIZE; ++column) to[column * gap] = fw_factor_at<C, SLOT>(at.batch, at.head, at.line, column, maths);
}

template <class C, int SLOT, class Maths> INLINE float fw_factor_at(i32 batch, i32 head, i32 line, i32 column, const Maths& maths) {
  typename C::Spot at;
  at.batch = batch, at.head = head, at.line = line, at.term = column;
  maths(fw_number<ACCESS + SLOT>(), at);
  return at.score;
}

// Some owned rows, which lie along a vector's lanes in all that they have. So a streamed row is used just as it is,
// and a softmax needs nothing from another lane.
template <class C> struct fw_lanes {
  static constexpr int COUNT = fw_panel<float>::COLUMNS;
  alignas(64) float own[2][C::SIZES0 > C::SIZES1 ? C::SIZES0 : C::SIZES1][COUNT], sums0[C::SIZES0][COUNT], sums1[C::SIZES1][COUNT];
  alignas(64) float peak[COUNT], total[COUNT], folds[C::FOLDS + !C::FOLDS][COUNT];
  typename C::Row rows[COUNT];
};

// One step's streamed rows, and their scores with one set of lanes.
template <class C> struct fw_stream_of {
  static constexpr int LINE0 = C::SIZES0 + 16, LINE1 = C::SIZES1 + 16;
  alignas(64) float first[C::STEP][LINE0], second[C::STEP][LINE1], scores[2][C::STEP][fw_panel<float>::COLUMNS];
  typename C::Column columns[C::STEP];
  typename C::Whole whole;
  i32 head, start, count;
};

// Takes a routine over a step's scores. With TESTS, those that are not kept give -inf or 0.
template <class C, int ROUTINE, bool TESTS, class Maths>
INLINE void fw_each_score(fw_lanes<C>& lanes, fw_stream_of<C>& step, const fw_rows tile, i32 top, const Maths& maths) {
  for (i32 column = 0; column < step.count; ++column) {
    const i32 other = step.start + column;
    const auto one = [&](i32 lane) INLINED {
      typename C::Spot at;
      const i32 place = fw_own<C>(at, tile, top + lane);
      fw_streamed<C>(at, tile, step.head, other);
      at.whole = step.whole, at.row = lanes.rows[lane], at.column = step.columns[column], at.kept = true;
      at.score = at.weight = step.scores[0][column][lane], at.slope = C::PRODUCTS > 1 ? step.scores[1][column][lane] : 0;
      if (TESTS) {
        maths(fw_number<MASK>(), at);
        at.kept &= (place < tile.sequence.length) & (other < tile.sequence.other);
        at.kept &= (other - place >= tile.sequence.low) & (other - place <= tile.sequence.high);
      }
#pragma GCC unroll 64
      for (int fold = 0; fold < C::FOLDS; ++fold) at.folds[fold] = lanes.folds[fold][lane];
      maths(fw_number<ROUTINE>(), at);
#pragma GCC unroll 64
      for (int fold = 0; fold < C::FOLDS; ++fold) lanes.folds[fold][lane] = at.folds[fold];
      if (ROUTINE == LOGIT) step.scores[0][column][lane] = at.kept ? at.score : -__builtin_inff();
      if (ROUTINE == VALUES && C::WEIGHS0) step.scores[1][column][lane] = at.kept ? at.values[0] : 0;
      if (ROUTINE == VALUES && C::WEIGHS1) step.scores[0][column][lane] = at.kept ? at.values[1] : 0;
    };
#pragma omp simd
    for (i32 lane = 0; lane < lanes.COUNT; ++lane) one(lane);
  }
}

// Turns a step's logits into weights below the new peak, and lets the older sums fade.
template <class C> INLINE void fw_soften_lanes(fw_lanes<C>& lanes, fw_stream_of<C>& step, float gain) {
  constexpr int COUNT = fw_lanes<C>::COUNT;
  alignas(64) float tops[COUNT], fading[COUNT], sums[COUNT] = {};
  __builtin_memcpy(tops, lanes.peak, sizeof tops);
  for (i32 column = 0; column < step.count; ++column)
#pragma omp simd
    for (i32 lane = 0; lane < COUNT; ++lane) tops[lane] = tops[lane] > step.scores[0][column][lane] ? tops[lane] : step.scores[0][column][lane];
#pragma omp simd
  for (i32 lane = 0; lane < COUNT; ++lane) {
    const float base = tops[lane] == -__builtin_inff() ? 0 : tops[lane];
    fading[lane] = fw_faint((lanes.peak[lane] - base) * gain), lanes.peak[lane] = tops[lane], tops[lane] = base;
  }
  for (i32 column = 0; column < step.count; ++column) {
    float* weights = step.scores[0][column];
#pragma omp simd
    for (i32 lane = 0; lane < COUNT; ++lane) weights[lane] = fw_faint((weights[lane] - tops[lane]) * gain);
#pragma omp simd
    for (i32 lane = 0; lane < COUNT; ++lane) sums[lane] += weights[lane];
  }
#pragma omp simd
  for (i32 lane = 0; lane < COUNT; ++lane) lanes.total[lane] = lanes.total[lane] * fading[lane] + sums[lane];
  for (i32 column = 0; column < C::SIZES1 * C::WEIGHS1; ++column)
#pragma omp simd
    for (i32 lane = 0; lane < COUNT; ++lane) lanes.sums1[column][lane] *= fading[lane];
}

template <class C, class Maths> INLINE void fw_load_step(fw_stream_of<C>& step, const fw_rows& tile, const Maths& maths) {
  for (i32 column = 0; column < step.count; ++column) {
    typename C::Spot at;
    const bool is_live = step.start + column < tile.sequence.other;
    at.h = tile.h, at.column = {}, fw_streamed<C>(at, tile, step.head, step.start + column);
    if (is_live) maths(fw_number<COLUMN>(), at);
    step.columns[column] = at.column;
    fw_widen_row<C, 2>(at, is_live, step.first[column], 1, maths);
    if constexpr (C::STREAMS > 1) fw_widen_row<C, 3>(at, is_live, step.second[column], 1, maths);
  }
}

template <class C, class Maths>
INLINE void fw_take_step(fw_lanes<C>& lanes, fw_stream_of<C>& step, const fw_rows& tile, i32 top, bool tests, float gain, fw_wishes& wishes, const Maths& maths) {
  constexpr int LINE0 = fw_stream_of<C>::LINE0, LINE1 = fw_stream_of<C>::LINE1;
  fw_multiply_rows<LINE0, 1>(step.first[0], lanes.own[0][0], step.count, C::SIZES0, step.scores[0][0], true, wishes);
  if constexpr (C::PRODUCTS > 1) fw_multiply_rows<LINE1, 1>(step.second[0], lanes.own[1][0], step.count, C::SIZES1, step.scores[1][0], true, wishes);
  constexpr int FIRST = C::SOFTMAX ? LOGIT : VALUES;
  if (tests || C::TESTS) fw_each_score<C, FIRST, true>(lanes, step, tile, top, maths);
  else fw_each_score<C, FIRST, false>(lanes, step, tile, top, maths);
  if constexpr (C::SOFTMAX) fw_soften_lanes(lanes, step, gain * 1.44269504f), fw_each_score<C, VALUES, C::TESTS>(lanes, step, tile, top, maths);
  if constexpr (C::WEIGHS0) fw_multiply_rows<1, LINE0>(step.first[0], step.scores[1][0], C::SIZES0, step.count, lanes.sums0[0], false, wishes);
  if constexpr (C::WEIGHS1) fw_multiply_rows<1, LINE1>(step.second[0], step.scores[0][0], C::SIZES1, step.count, lanes.sums1[0], false, wishes);
}

template <class C, int STREAM, class Sums, class Pointer> INLINE void fw_store_lane(Pointer to, const Sums& sums, i32 lane, const typename C::Spot& at) {
  for (int column = 0; column < (STREAM ? C::SIZES1 : C::SIZES0); ++column)
    to[at.offsets[STREAM] + column * at.strides[STREAM]] = C::rounded(fw_number<STREAM>(), at.kept ? sums[column][lane] * at.values[STREAM] : 0);
}

// One tile. Each step is widened once, and stays in the cache while the sets of lanes pass by.
template <class C, class Maths, class Arrays> INLINE void fw_sweep_tile(const fw_layers& layers, u32 number, const Maths& maths, const Arrays& arrays) {
  constexpr int COUNT = fw_lanes<C>::COUNT;
  const fw_rows tile = fw_rows_at<C>(layers, number, maths);
  const fw_span span = fw_span_of<C>(layers, tile);
  const i32 rows = fw_least(C::ROWS, tile.room * C::PACKED - tile.row);
  fw_lanes<C> all[C::ROWS / COUNT];
  fw_stream_of<C> step;
  fw_wishes wishes;
  typename C::Spot at;
  wishes.count = wishes.granted = 0, wishes.pause = -1;
  fw_own<C>(at, tile, 0), maths(fw_number<WHOLE>(), at), maths(fw_number<GAIN>(), at), step.whole = at.whole;
  for (i32 row = 0; row < (rows + COUNT - 1) / COUNT * COUNT; ++row) {
    fw_lanes<C>& lanes = all[row / COUNT];
    const bool is_live = fw_own<C>(at, tile, row) < tile.sequence.length;
    if (row % COUNT == 0) __builtin_memset(lanes.sums0, 0, (char*)lanes.rows - (char*)lanes.sums0);
    at.row = {};
    if (is_live) maths(fw_number<ROW>(), at);
    lanes.rows[row % COUNT] = at.row, lanes.peak[row % COUNT] = -__builtin_inff();
    fw_widen_row<C, 0>(at, is_live, &lanes.own[0][0][row % COUNT], COUNT, maths);
    if constexpr (C::PRODUCTS > 1) fw_widen_row<C, 1>(at, is_live, &lanes.own[1][0][row % COUNT], COUNT, maths);
  }
  for (step.head = 0; step.head < C::CHAINED; ++step.head)
    for (i32 which = span.begin; which < span.end; ++which) {
      const i32 found = fw_survey<C>(tile, span, step.head, which, maths);
      if (!(found & SOME)) continue;
      step.start = which * C::STEP, step.count = fw_least(C::STEP, (C::SKIPS ? tile.sequence.other : layers.streamed) - step.start);
      fw_load_step(step, tile, maths);
      for (i32 top = 0; top < rows; top += COUNT) {
        const fw_span own = {(tile.row + top) / C::PACKED, (tile.row + top + COUNT - 1) / C::PACKED};
        const bool is_near = step.start + step.count > own.top + tile.sequence.low && step.start <= own.bottom + tile.sequence.high;
        if (is_near || !C::SKIPS) fw_take_step(all[top / COUNT], step, tile, top, found & HOLES || fw_is_cut<C>(tile, own, which), at.gain, wishes, maths);
      }
    }
  for (i32 row = 0; row < rows; ++row) {
    const fw_lanes<C>& lanes = all[row / COUNT];
    at.peak = lanes.peak[row % COUNT], at.total = lanes.total[row % COUNT];
    for (int fold = 0; fold < C::FOLDS; ++fold) at.folds[fold] = lanes.folds[fold][row % COUNT];
    fw_finish_row<C>(at, tile, row, true, maths);
    if constexpr (C::WEIGHS0) fw_store_lane<C, 0>(arrays(fw_number<4>()), lanes.sums0, row % COUNT, at);
    if constexpr (C::WEIGHS1) fw_store_lane<C, 1>(arrays(fw_number<5>()), lanes.sums1, row % COUNT, at);
  }
}
