// The totals of PANEL_ROWS rows and PANEL_VECTORS vectors of columns stay in registers.
#if __AVX512F__
enum { PANEL_BYTES = 64, PANEL_ROWS = 12, PANEL_VECTORS = 2 };
#elif __AVX__
enum { PANEL_BYTES = 32, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#else
enum { PANEL_BYTES = 16, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#endif

template <class T> struct fw_panel {
  static constexpr int LANES = PANEL_BYTES / sizeof(T), COLUMNS = LANES * PANEL_VECTORS;
  typedef T Vector __attribute__((vector_size(PANEL_BYTES), may_alias));
};

// Lines of memory that will soon be needed. Runs are too short for the processor to find them, and asking for many at
// once would stall it. So the products ask for one now and then.
struct fw_wishes {
  const void* lines[4096];
  int count, granted, pause;  // one less than a power of two: the terms between two
  void add(const void* line) { lines[count] = line, count += count < 4095; }
  void grant_all() {
    while (granted < count) fw_prefetch(lines[granted++]);
    count = granted = 0;
  }
};

template <class Vector> INLINE void fw_add_product(Vector& total, Vector a, Vector b) {
#if __FMA__
  if constexpr (sizeof(a[0]) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
  total += a * b;
#endif
}

// Sums `count` terms from zero, and adds them to the totals or, if they are the `first`, starts those. They are so few
// that sums of bytes' products are exact. The left factor's rows lie DOWN apart, and its terms ALONG.
template <int ROWS, int DOWN, int ALONG, class T, class Total>
static __attribute__((noinline)) void fw_multiply_panel(const T* left, const T* right, i64 count, Total* totals, i64 stride, bool first, fw_wishes& wishes) {
  typedef typename fw_panel<T>::Vector Vector;
  typedef typename fw_panel<Total>::Vector Totals;
  Vector sums[ROWS][PANEL_VECTORS] = {};
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * PANEL_VECTORS; ++i) __builtin_prefetch((Totals*)(totals + i / PANEL_VECTORS * stride) + i % PANEL_VECTORS);
  const void **wish = wishes.lines + wishes.granted, **last_wish = wishes.lines + wishes.count;
  const i64 pause = wishes.pause;
#pragma GCC unroll 2
  for (i64 term = 0; term < count; ++term, right += fw_panel<T>::COLUMNS) {
    Vector columns[PANEL_VECTORS];
    if (!(term & pause) && wish < last_wish) fw_prefetch(*wish++);
#pragma GCC unroll 4
    for (int i = 0; i < PANEL_VECTORS; ++i) columns[i] = ((const Vector*)right)[i];
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; ++row) {
      const Vector spread = left[row * DOWN + term * ALONG] - Vector{};
#pragma GCC unroll 4
      for (int i = 0; i < PANEL_VECTORS; ++i) fw_add_product(sums[row][i], spread, columns[i]);
    }
  }
  wishes.granted = wish - wishes.lines;
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * PANEL_VECTORS; ++i) {
    Totals& total = ((Totals*)(totals + i / PANEL_VECTORS * stride))[i % PANEL_VECTORS];
    const auto sum = sums[i / PANEL_VECTORS][i % PANEL_VECTORS];
    Totals added = __builtin_convertvector(sum, Totals);
    if constexpr (Total(0.5) == 0) {  // integers wrap
      typedef u32 Bits __attribute__((vector_size(PANEL_BYTES)));
      total = first ? added : (Totals)((Bits)total + (Bits)added);
    } else {
      total = first ? added : total + added;
    }
  }
}

template <int... I> struct fw_sequence {};

template <int COUNT, int... I> INLINE auto fw_up_to() {
  if constexpr (COUNT == 0) return fw_sequence<I...>();
  else return fw_up_to<COUNT - 1, COUNT - 1, I...>();
}

template <int FIRST, class Vector, int... I> INLINE Vector fw_interleaved(Vector a, Vector b, fw_sequence<I...>) {
  return Vector{(I % 2 ? b : a)[FIRST + I / 2]...};
}

// Terms and columns change places in squares. Only AVX-512 interleaves more than 16 bytes in one instruction.
template <int COUNT, int LINE, class T> INLINE void fw_turn(T* to, const T* from, i64 terms) {
  constexpr int SIDE = (PANEL_BYTES == 64 ? 64 : 16) / sizeof(T);
  typedef T Vector __attribute__((vector_size(SIDE * sizeof(T)), may_alias));
  for (i64 term = 0; term < terms; term += SIDE)
#pragma GCC unroll 4
    for (int column = 0; column < COUNT; column += SIDE) {
      Vector now[SIDE], next[SIDE];
#pragma GCC unroll 16
      for (int i = 0; i < SIDE; ++i) now[i] = *(const Vector*)(from + (column + i) * LINE + term);
#pragma GCC unroll 4
      for (int round = 1; round < SIDE; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < SIDE / 2; ++i) {
          next[2 * i] = fw_interleaved<0>(now[i], now[i + SIDE / 2], fw_up_to<SIDE>());
          next[2 * i + 1] = fw_interleaved<SIDE / 2>(now[i], now[i + SIDE / 2], fw_up_to<SIDE>());
        }
#pragma GCC unroll 16
        for (int i = 0; i < SIDE; ++i) now[i] = next[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < SIDE; ++i) *(Vector*)(to + (term + i) * fw_panel<T>::COLUMNS + column) = now[i];
    }
}

// One tile. For each run of terms the right factors are packed once, and stay in the second cache while strips of the
// left one pass by in the first. A strip's epilogue follows its last run at once.
//
// left(0, row, first, count, to) and right(product, column, ...) give a run of one row's or column's terms. If a factor
// is TURNED, they give one term of a run of rows or columns instead. finish(row, first, count, totals) stores a row.
// Given no memory, each adds to the wishes what it would touch.
template <class C, class Left, class Right, class Finish>
INLINE void fw_panels(const fw_tile& tile, i64 height, i64 width, fw_wishes& wishes, const Left& left, const Right& right, const Finish& finish) {
  typedef typename C::Element T;
  constexpr int COLUMNS = fw_panel<T>::COLUMNS, STEP = C::STEP, WIDTH = C::WIDTH, TOGETHER = COLUMNS < 16 ? COLUMNS : 16;
  constexpr int LINE = STEP + 16, GROUP = 48, DOWN = C::LEFT_TURNED ? 1 : LINE, ALONG = C::LEFT_TURNED ? GROUP : 1;
  alignas(64) T strips[GROUP * LINE], panels[C::PRODUCTS][WIDTH / COLUMNS][STEP][COLUMNS];
  alignas(64) typename C::Total totals[C::HEIGHT][C::PRODUCTS * WIDTH + 16];
  const i64 rows = fw_fewer(height, tile.end - tile.row);
  i64 first = tile.first;
  if (rows > 0) do {
    const i64 count = fw_more(0, fw_fewer(STEP, tile.last - first));
    wishes.count = wishes.granted = 0;
    for (int product = 0; product < C::PRODUCTS; ++product) {
      const auto packed = panels[product];
      if (width % COLUMNS) __builtin_memset(packed[width / COLUMNS], 0, count * sizeof packed[0][0]);
      if constexpr (C::RIGHT_TURNED) {
        for (i64 term = 0; term < count; ++term) {
          if (first == tile.first) right(product, first + term + 8, tile.column, width, nullptr), wishes.grant_all();
          right(product, first + term, tile.column, width, strips);
          for (i64 at = 0; at < width / COLUMNS; ++at) __builtin_memcpy(packed[at][term], strips + at * COLUMNS, sizeof packed[0][0]);
          for (i64 at = 0; at < width % COLUMNS; ++at) packed[width / COLUMNS][term][at] = strips[width - width % COLUMNS + at];
        }
      } else {
        for (i64 at = 0; at < width; at += TOGETHER) {
          for (int i = 0; i < TOGETHER; ++i) {
            if (first == tile.first) right(product, tile.column + at + i + 8, first, count, nullptr), wishes.grant_all();
            right(product, tile.column + fw_fewer(at + i, width - 1), first, count, strips + i * LINE);
          }
          fw_turn<TOGETHER, LINE>(&packed[at / COLUMNS][0][at % COLUMNS], strips, count);
        }
      }
    }
    for (i64 top = 0, strip; top < rows; top += strip) {
      strip = rows - top >= PANEL_ROWS ? PANEL_ROWS : rows - top >= PANEL_ROWS / 3 ? PANEL_ROWS / 3 : 1;
      const i64 held = C::LEFT_TURNED ? top % GROUP : 0;
      for (i64 i = 0; i < (C::LEFT_TURNED ? count * !held : strip); ++i) {
        if constexpr (C::LEFT_TURNED) left(0, first + i, tile.row + top, fw_fewer(GROUP, rows - top), strips + i * GROUP);
        else left(0, tile.row + top + i, first, count, strips + i * LINE);
      }
      const i64 later = fw_fewer(STEP, tile.last - first - STEP), runs = C::RIGHT_TURNED ? later : width * (later > 0);
      wishes.count = wishes.granted = 0;
      for (i64 i = top; i < top + strip; ++i) {
        if (later <= 0) finish(tile.row + i, tile.column, width, nullptr);
        if (!C::LEFT_TURNED) left(0, tile.row + i + strip, first, count, nullptr);
      }
      for (i64 i = held * count / GROUP; i < (held + strip) * count / GROUP * C::LEFT_TURNED; ++i)
        left(0, first + i, tile.row + top - held + GROUP, GROUP, nullptr);
      for (i64 i = top * runs / rows; i < (top + strip) * runs / rows; ++i)
        for (int product = 0; product < C::PRODUCTS; ++product)
          C::RIGHT_TURNED ? right(product, first + STEP + i, tile.column, width, nullptr) : right(product, tile.column + i, first + STEP, later, nullptr);
      const i64 chances = C::PRODUCTS * width / COLUMNS * count;
      wishes.pause = 4 * wishes.count <= chances ? 3 : 2 * wishes.count <= chances;
      const auto multiply = strip == PANEL_ROWS ? fw_multiply_panel<PANEL_ROWS, DOWN, ALONG, T, typename C::Total>
                            : strip > 1         ? fw_multiply_panel<PANEL_ROWS / 3, DOWN, ALONG, T, typename C::Total>
                                                : fw_multiply_panel<1, DOWN, ALONG, T, typename C::Total>;
      for (int product = 0; product < C::PRODUCTS; ++product)
        for (i64 at = 0; at < width; at += COLUMNS)
          multiply(strips + held, panels[product][at / COLUMNS][0], count, &totals[top][product * WIDTH + at],
                   C::PRODUCTS * WIDTH + 16, first == tile.first, wishes);
      for (i64 row = top; row < top + strip && later <= 0; ++row) finish(tile.row + row, tile.column, width, totals[row]);
    }
  } while ((first += STEP) < tile.last);
}
