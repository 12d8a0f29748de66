#define INLINED __attribute__((always_inline))
// The routines of a kernel's `maths`. The last two have one for each slot: the owned factors of the score and of the
// slope, and then the streamed ones.
enum { SEQUENCE, SQUARE, GAIN, WHOLE, ROW, COLUMN, MASK, LOGIT, VALUES, FINISH, STAGE, LOCATE, ACCESS = LOCATE + 4 };
enum { SOME = 1, HOLES = 2 };

template <int N> struct fw_number {
  static constexpr int NUMBER = N;
};

// An owned row at place p keeps those of the `other` side's that lie from p + low to p + high.
struct fw_sequence_of {
  i32 start, length, other, low, high;
};

// What a routine takes, and what it gives. Only the fields that one uses ever reach a register.
template <class Whole, class Row, class Column, int FOLDS, class Index> struct fw_spot {
  i32 b, h, i, j, part, batch, head, line, term, square;
  u32 stage, barrier;
  bool kept, stores;
  float score, slope, weight, peak, total, gain, values[2], folds[FOLDS];
  Index offsets[2], strides[2];
  fw_sequence_of sequence;
  Whole whole;
  Row row;
  Column column;
};

// A layer is one part of one head, or of a group of them, and has `down` tiles. So many run `together`, with their
// longest tiles first.
struct fw_layers {
  u32 tiles, count, together, down, heads, parts;
  i32 batch, own, streamed;
};

// The rows from `row` on. Results are stored up to the place `room`, and are zero from the length on.
struct fw_rows {
  i32 b, h, part, row, room;
  fw_sequence_of sequence;
};

INLINE i32 fw_most(i32 a, i32 b) { return a > b ? a : b; }

template <class C, class Maths> INLINE auto fw_sequence_at(const Maths& maths, i32 b) -> fw_sequence_of {
  typename C::Spot at;
  at.b = b;
  maths(fw_number<SEQUENCE>(), at);
  return at.sequence;
}

// If sequences lie end to end, number b has the tiles from start / ROWS + b on, which are always enough.
template <class C, class Maths> INLINE auto fw_rows_at(const fw_layers& layers, u32 number, const Maths& maths) -> fw_rows {
  const u32 first = number / (layers.together * layers.down) * layers.together, rest = number - first * layers.down;
  const u32 count = fw_least(layers.together, layers.count - first), part = C::SPLIT ? (first + rest % count) % layers.parts : 0;
  const u32 layer = (first + rest % count) / (C::SPLIT ? layers.parts : 1);
  i32 slot = C::REVERSED ? layers.down - 1 - rest / count : rest / count, b = layer / layers.heads, room = layers.own;
  if constexpr (C::RAGGED) {
    const auto slot_of = [&](i32 b) INLINED { return fw_sequence_at<C>(maths, b).start * C::PACKED / C::ROWS + b; };
    slot_of(number % layers.batch);  // so that each is checked, even if a search would pass it by
    for (i32 beyond = layers.batch; beyond - b > 1;) {
      const i32 middle = (b + beyond) / 2;
      if (slot_of(middle) <= slot) b = middle;
      else beyond = middle;
    }
    slot = fw_most(0, slot - slot_of(b));
    room = (b + 1 < layers.batch ? fw_sequence_at<C>(maths, b + 1).start : room) - fw_sequence_at<C>(maths, b).start;
  }
  return {b, (i32)(layer % layers.heads) * C::PACKED * C::CHAINED, (i32)part, slot * C::ROWS, room, fw_sequence_at<C>(maths, b)};
}

// Sets the places of a tile's row, or of the streamed side's for one of the chained heads.
template <class C> INLINE i32 fw_own_at(typename C::Spot& at, const fw_rows& tile, u32 row) {
  at.b = tile.b, at.h = tile.h + row % C::PACKED;
  return (C::SIDE ? at.j : at.i) = row / C::PACKED;
}

template <class C> INLINE i32 fw_own(typename C::Spot& at, const fw_rows& tile, u32 row) { return fw_own_at<C>(at, tile, tile.row + row); }

template <class C> INLINE void fw_streamed(typename C::Spot& at, const fw_rows& tile, i32 head, i32 place) {
  at.b = tile.b, (C::SIDE ? at.i : at.j) = place;
  if (C::CHAINED > 1) at.h = tile.h + head;
}

// A tile's first and last place within its length, and the steps that it takes.
struct fw_span {
  i32 top, bottom, begin, end;
};

template <class C> INLINE auto fw_span_of(const fw_layers& layers, const fw_rows& tile) -> fw_span {
  const fw_sequence_of& of = tile.sequence;
  const i32 top = (u32)tile.row / C::PACKED, bottom = fw_least((u32)(tile.row + C::ROWS - 1) / C::PACKED, of.length - 1);
  const i32 first = C::SKIPS ? fw_most(0, top + of.low) : 0;
  const i32 last = !C::SKIPS ? layers.streamed : top <= bottom ? fw_least(of.other, bottom + of.high + 1) : 0;
  const i32 begin = (u32)first / C::STEP, end = first < last ? (u32)(last + C::STEP - 1) / C::STEP : begin;
  if (!C::SPLIT) return {top, bottom, begin, end};
  const i32 each = (end - begin + layers.parts - 1) / layers.parts;
  return {top, bottom, begin + tile.part * each, fw_least(end, begin + tile.part * each + each)};
}

// Whether the mask keeps SOME of a step's scores, and whether it has HOLES there.
template <class C, class Maths> INLINE i32 fw_survey(const fw_rows& tile, const fw_span& span, i32 head, i32 step, const Maths& maths) {
  if (!C::MASKED || !C::SKIPS) return C::SKIPS ? SOME : SOME | HOLES;
  typename C::Spot at;
  constexpr int DOWN = (C::ROWS / C::PACKED + 63) / 64 + (C::PACKED > 1), ACROSS = (C::STEP + 63) / 64;
  i32 found = 0;
  const i32 last = fw_least(step * C::STEP + C::STEP, tile.sequence.other) - 1;
#pragma unroll
  for (i32 i = 0; i < DOWN * ACROSS; ++i)  // some may repeat, so that no load waits for a branch
    for (i32 packed = 0; packed < C::PACKED; ++packed) {
      const i32 own = fw_least(span.top + i / ACROSS * 64, span.bottom), other = fw_least(step * C::STEP + i % ACROSS * 64, last);
      at.b = tile.b, at.h = tile.h + head + packed, at.i = C::SIDE ? other : own, at.j = C::SIDE ? own : other;
      maths(fw_number<SQUARE>(), at);
      found |= at.square;
    }
  return found;
}

// Whether the band or the length cuts through a step.
template <class C> INLINE bool fw_is_cut(const fw_rows& tile, const fw_span& span, i32 step) {
  const i32 first = step * C::STEP, last = first + C::STEP - 1;
  return first < span.bottom + tile.sequence.low || last > span.top + tile.sequence.high || last >= tile.sequence.other;
}

// Stores a row's single numbers, if it `stores`. Leaves each weighted sum's factor, offset and stride in the spot.
template <class C, class Maths> INLINE bool fw_finish_row(typename C::Spot& at, const fw_rows& tile, u32 row, bool stores, const Maths& maths) {
  const i32 place = fw_own<C>(at, tile, row);
  at.kept = place < tile.sequence.length, at.stores = stores && place < tile.room, at.part = tile.part;
  at.batch = C::RAGGED ? 0 : tile.b, at.head = (u32)at.h / C::CHAINED, at.line = tile.sequence.start + place;
  if (!at.kept) at.peak = fw_bitcast<float>(0xff800000u), at.total = 0;
  maths(fw_number<FINISH>(), at);
  return place < tile.room;
}
