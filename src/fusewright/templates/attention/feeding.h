// One warp finds the tiles and their steps, and loads them. Each ring of stages has a barrier that says when one is
// full, and one that says when it is empty again. With the owned factors comes a record of the tile, and with each
// step a note and the columns' values. So the warps that compute need to know nothing else.
enum { OWNED, FIRST_STREAM, SECOND_STREAM };
enum { IS_CUT = 1, ENDS_TILE = 2, ENDS_ALL = 4, FLAGS = 8 };
// A record outlives its factors, until the tile's results are stored.
enum { RECORDS = 4 };

struct alignas(8) fw_note {
  i32 start, flags;  // and above the flags, the chained head
};

template <class C> INLINE u32 fw_full(int ring, u32 stage) { return C::BARRIERS + (ring * C::STAGES + stage) * 16; }

template <class C> INLINE u32 fw_empty(int ring, u32 stage) { return fw_full<C>(ring, stage) + 8; }

template <class C, int SLOT> INLINE u32 fw_tile_at(u32 stage) {
  constexpr int LINES = SLOT < 2 ? C::ROWS : C::STEP, BOTH = C::BLOCKS0 + ((SLOT < 2 ? C::PRODUCTS : C::STREAMS) > 1) * C::BLOCKS1;
  return (SLOT < 2 ? 0 : C::STREAMED) + (stage * BOTH + SLOT % 2 * C::BLOCKS0) * LINES * 128;
}

// Each word of the columns' values has a line of its own, so that a thread loads those of two neighbours at once.
template <class C> struct fw_column_words {
  static constexpr int COUNT = sizeof(typename C::Column) / 4;
  u32 of[COUNT];
};

template <class C> INLINE u32 fw_columns_at(u32 stage) { return C::COLUMNS + stage * C::STEP * sizeof(typename C::Column); }

template <class C> INLINE auto fw_column_of(u32 stage, int group, int second) -> typename C::Column {
  const auto* pairs = &on_chip<fw_words<8>>(fw_columns_at<C>(stage) + threadIdx.x % 4 * 8);
  fw_column_words<C> found;
#pragma unroll
  for (int word = 0; word < found.COUNT; ++word) found.of[word] = fw_words<8>(pairs[word * C::STEP / 2 + group * 4]).words[second];
  return fw_bitcast<typename C::Column>(found);
}

// An array with an element for each score has a line for each query. This is the thread's score `number`, whose first
// row is `row`. Swizzling is linear in an offset's bits, so the thread's part and the number's are worked out apart.
template <class C, class T> INLINE T fw_staged(u32 start, u32 row, int number) {
  constexpr bool IN_PAIRS = !C::SIDE && sizeof(T) <= 2;
  const auto offset = [](u32 own, u32 other) INLINED {
    const u32 line = C::SIDE ? other : own, byte = (C::SIDE ? own : other) * sizeof(T);
    return fw_swizzled((byte / 128 * (C::SIDE ? C::STEP : C::ROWS) + line) * 128 + byte % 128);
  };
  const u32 fixed = offset(number / 2 % 2 * 8, number / 4 * 8 + !IN_PAIRS * number % 2);
  const u32 first = start + (offset(row, threadIdx.x % 4 * 2) ^ (fixed & 0x70));
  if constexpr (!IN_PAIRS) return (&on_chip<T>(first))[(fixed & ~0x70) / sizeof(T)];
  else if constexpr (sizeof(T) == 1) return (&on_chip<u16>(first))[(fixed & ~0x70) / 2] >> number % 2 * 8;
  else return (&on_chip<u32>(first))[(fixed & ~0x70) / 4] >> number % 2 * 16;
}

// Whether the threads that attend read a step's first stage themselves.
template <class C> constexpr bool fw_is_read = C::HAS_COLUMNS || C::ARRAY_BYTES > 0;

// Whether those threads read, with ordinary loads, a part of this ring's stages that TMA fills.
template <class C> INLINE bool fw_reads_tma(int ring) {
  if (C::WARPGROUPS) return ring == FIRST_STREAM && C::ARRAY_BYTES > 0;
  return ring == OWNED ? C::height(0) || C::height(1) : C::height(ring == FIRST_STREAM ? 2 : 3);
}

template <class C> INLINE u32 fw_record_at(u32 number) { return C::RECORD + number % RECORDS * 64; }

template <class C, int SLOT> INLINE bool fw_locate_row(typename C::Spot& at, const fw_rows& tile, i32 head, i32 start, u32 row) {
  if (SLOT < 2) return fw_own<C>(at, tile, row) < tile.sequence.length;
  at.h = tile.h, fw_streamed<C>(at, tile, head, start + row);
  return start + (i32)row < tile.sequence.other;
}

// Starts a factor's tile on its way, and gives the bytes that the copy engine will bring. That takes boxes of HEIGHT
// rows, if it can. Where a sequence ends inside its array, threads copy the rows instead and put zeros after them.
template <class C, int SLOT, class Maths, class Arrays, class Maps>
INLINE u32 fw_fetch(const fw_rows& tile, i32 head, i32 start, u32 stage, u32 barrier, const Maths& maths, const Arrays& arrays, const Maps& maps) {
  constexpr int LINES = SLOT < 2 ? C::ROWS : C::STEP, BLOCKS = SLOT % 2 ? C::BLOCKS1 : C::BLOCKS0, HEIGHT = C::height(SLOT);
  constexpr int SIZE = (SLOT % 2 ? C::SIZES1 : C::SIZES0) * C::BYTES, DEPTH = (SLOT % 2 ? C::DEPTHS1 : C::DEPTHS0) * C::BYTES;
  const u32 lane = threadIdx.x % 32, to = fw_tile_at<C, SLOT>(stage);
  typename C::Spot at;
  if constexpr (HEIGHT > 0) {
    if (!C::is_trimmed(SLOT) || fw_locate_row<C, SLOT>(at, tile, head, start, LINES - 1)) {
      if (lane < LINES / HEIGHT) {
        fw_locate_row<C, SLOT>(at, tile, head, start, LINES > HEIGHT ? lane * HEIGHT : 0);
        maths(fw_number<LOCATE + SLOT>(), at), maths(fw_number<ACCESS + SLOT>(), at);
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          copy_box<4, 1>(to + (block * LINES + (LINES > HEIGHT ? lane * HEIGHT : 0)) * 128, maps(fw_number<SLOT>()), barrier,
                         block * 128 / C::BYTES, at.line, at.head, at.batch);
      }
      return BLOCKS * LINES * 128;
    }
  }
  if constexpr (!HEIGHT || C::is_trimmed(SLOT)) {
    // Where this is the only way, all rows are looked up before any is copied, and many copies start at once.
    constexpr int AHEAD = HEIGHT || SLOT < 2 ? 1 : (LINES + 31) / 32, TOGETHER = AHEAD > 1 ? 8 : 2;
#pragma unroll 1
    for (u32 first = 0; first < LINES; first += 32 * AHEAD) {
      typename C::Spot rows[AHEAD];
#pragma unroll
      for (u32 turn = 0; turn < AHEAD; ++turn) {
        const u32 row = first + 32 * turn + lane;
        rows[turn].offsets[0] = 0, rows[turn].kept = row < LINES && fw_locate_row<C, SLOT>(rows[turn], tile, head, start, row);
        if (rows[turn].kept) maths(fw_number<LOCATE + SLOT>(), rows[turn]), maths(fw_number<ACCESS + SLOT>(), rows[turn]);
      }
#pragma unroll
      for (u32 turn = 0; turn < AHEAD; ++turn) {
        const u32 live = lanes_where(rows[turn].kept);
        if (SLOT < 2 && !live) break;  // what an owned row beyond the length holds reaches no result
#pragma unroll TOGETHER
        for (u32 four = 0; four < (LINES < 32 ? LINES : 32); four += 4) {
          const u32 row = four + lane / 8, line = to + fw_swizzled((first + 32 * turn + row) * 128 + lane % 8 * 16);
          const auto from = arrays(fw_number<SLOT>()) + (from_lane(rows[turn].offsets[0], row) + lane % 8 * 16 / C::BYTES);
#pragma unroll
          for (int block = 0; block < BLOCKS; ++block) {
            const i32 byte = block * 128 + lane % 8 * 16;
            const auto piece = from + block * 128 / C::BYTES;
            if (block * 128 + 128 <= SIZE) copy_whole<16>(line + block * LINES * 128, piece, live >> row & 1);
            else if (byte < DEPTH) copy_bytes<16>(line + block * LINES * 128, piece, (live >> row & 1) * fw_most(0, fw_least(16, SIZE - byte)));
          }
        }
      }
    }
    barrier_await_copies(barrier);
  }
  return 0;
}

INLINE void fw_announce(u32 barrier, u32 bytes) {
  if (threadIdx.x % 32 == 0) barrier_expect(barrier, bytes);
  else barrier_arrive(barrier);
}

// A tile's steps that the mask does not rule out. Each lane surveys one of 32 at a time.
struct fw_walk {
  i32 head, step, base;
  u32 some, holes;
};

template <class C, class Maths> INLINE bool fw_walk_on(fw_walk& walk, const fw_rows& tile, const fw_span& span, const Maths& maths) {
  for (;;) {
    if (++walk.step >= span.end) {
      if (span.begin >= span.end || ++walk.head == C::CHAINED) return false;
      walk.step = span.begin, walk.base = -32;
    }
    if (!C::MASKED || !C::SKIPS) return true;
    if (walk.step - walk.base >= 32) {
      const i32 own = (walk.base = walk.step) + threadIdx.x % 32;
      const i32 found = own < span.end ? fw_survey<C>(tile, span, walk.head, own, maths) : 0;
      walk.some = lanes_where(found & SOME), walk.holes = lanes_where(found & HOLES);
    }
    const u32 coming = walk.some >> (walk.step - walk.base);
    if (coming & 1) return true;
    if (!coming) walk.step = walk.base + 31;
  }
}

// A tile with nothing to do still takes one step, which lies beyond the length. If tiles differ in cost, each block
// draws its next one from a counter; no result depends on which.
template <class C, class Counter, class Maths, class... Memory>
INLINE void fw_feed(const fw_layers& layers, u32 blocks, Counter counter, const Maths& maths, const Memory&... memory) {
  const u32 lane = threadIdx.x % 32;
  fw_ring ring = {0, 0}, owned = {0, 0};
  for (u32 number = blockIdx.x, count = 0; number < layers.tiles; ++count, advance<C::OWNED_STAGES>(owned)) {
    const fw_rows tile = fw_rows_at<C>(layers, number, maths);
    const fw_span span = fw_span_of<C>(layers, tile);
    barrier_wait(fw_empty<C>(OWNED, owned.stage), owned.round ^ 1);
    u32 full = fw_full<C>(OWNED, owned.stage), bytes = fw_fetch<C, 0>(tile, 0, 0, owned.stage, full, maths, memory...);
    if constexpr (C::PRODUCTS > 1) bytes += fw_fetch<C, 1>(tile, 0, 0, owned.stage, full, maths, memory...);
    if (lane == 0) on_chip<fw_record>(fw_record_at<C>(count)).tile = tile;
    fw_announce(full, bytes);
    fw_walk walk = {0, span.begin - 1, -32, 0, 0};
    bool more = fw_walk_on<C>(walk, tile, span, maths);
    do {
      const bool has_holes = !C::SKIPS || (C::MASKED && walk.holes >> (walk.step - walk.base & 31) & 1);
      const i32 start = more ? walk.step * C::STEP : (tile.sequence.other + C::STEP - 1) / C::STEP * C::STEP, head = more ? walk.head : 0;
      i32 flags = head * FLAGS + (!more || has_holes || fw_is_cut<C>(tile, span, walk.step)) * IS_CUT;
      more = more && fw_walk_on<C>(walk, tile, span, maths);
      if constexpr (C::DRAWS) {
        if (!more && lane == 0) number = layers.tiles > blocks ? next_ticket(&counter[0]) : 0;
      }
      fw_column_words<C> columns[(C::STEP + 31) / 32] = {};
#pragma unroll
      for (u32 turn = 0; turn < (C::STEP + 31) / 32 * C::HAS_COLUMNS; ++turn) {
        typename C::Spot at;
        at.column = {};
        if (fw_locate_row<C, 2>(at, tile, head, as_it_is(start + (i32)lane), turn * 32)) maths(fw_number<COLUMN>(), at);
        columns[turn] = fw_bitcast<fw_column_words<C>>(at.column);
      }
      barrier_wait(fw_empty<C>(FIRST_STREAM, ring.stage), ring.round ^ 1);
      full = fw_full<C>(FIRST_STREAM, ring.stage), bytes = fw_fetch<C, 2>(tile, head, start, ring.stage, full, maths, memory...);
#pragma unroll
      for (u32 turn = 0; turn < (C::STEP + 31) / 32 * C::HAS_COLUMNS; ++turn)
#pragma unroll
        for (int word = 0; word < fw_column_words<C>::COUNT; ++word)
          if (turn * 32 + lane < C::STEP) (&on_chip<u32>(fw_columns_at<C>(ring.stage) + lane * 4))[word * C::STEP + turn * 32] = columns[turn].of[word];
      if (C::ARRAY_BYTES && lane == 0) {
        typename C::Spot at;
        fw_own<C>(at, tile, 0), fw_streamed<C>(at, tile, head, start);
        at.stage = C::ARRAYS + ring.stage * C::ARRAY_BYTES, at.barrier = full, bytes += C::ARRAY_BYTES;
        maths(fw_number<STAGE>(), at);
      }
      if (!more) number = (C::DRAWS ? from_lane(number, 0) : number) + blocks, flags |= ENDS_TILE | (number >= layers.tiles) * ENDS_ALL;
      if (lane == 0) on_chip<fw_note>(C::NOTES + 8 * ring.stage) = {start, flags};
      fw_announce(full, bytes);
      if constexpr (C::STREAMS > 1) {
        barrier_wait(fw_empty<C>(SECOND_STREAM, ring.stage), ring.round ^ 1);
        full = fw_full<C>(SECOND_STREAM, ring.stage);
        fw_announce(full, fw_fetch<C, 3>(tile, head, start, ring.stage, full, maths, memory...));
      }
      advance<C::STAGES>(ring);
    } while (more);
  }
  fw_finish_copies();
}

struct alignas(64) fw_record {
  fw_rows tile;
};
