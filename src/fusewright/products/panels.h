// The totals of PANEL_ROWS rows and PANEL_VECTORS vectors of columns stay in registers.
#if __AVX512F__
enum { PANEL_BYTES = 64, PANEL_ROWS = 6, PANEL_VECTORS = 4 };
#elif __AVX__
enum { PANEL_BYTES = 32, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#else
enum { PANEL_BYTES = 16, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#endif

template <class T> struct fw_panel {
  static constexpr int LANES = PANEL_BYTES / sizeof(T), COLUMNS = LANES * PANEL_VECTORS;
  typedef T Vector __attribute__((vector_size(PANEL_BYTES), may_alias));
};

template <class Vector> INLINE void fw_add_product(Vector& total, Vector a, Vector b) {
#if __FMA__
  if constexpr (sizeof(a[0]) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
  total += a * b;
#endif
}

// Sums `count` terms from zero, and adds them to the totals or, if they are the `first`, starts those. The rows' terms
// are STEP apart, and so few that sums of bytes' products are exact.
template <int ROWS, int STEP, class T, class Total>
static __attribute__((noinline)) void fw_multiply_panel(const T* left, const T* right, i64 count, Total* totals, i64 stride, bool first) {
  typedef typename fw_panel<T>::Vector Vector;
  typedef typename fw_panel<Total>::Vector Totals;
  Vector sums[ROWS][PANEL_VECTORS] = {};
#pragma GCC unroll 2
  for (i64 term = 0; term < count; ++term, right += fw_panel<T>::COLUMNS) {
    Vector columns[PANEL_VECTORS];
#pragma GCC unroll 4
    for (int i = 0; i < PANEL_VECTORS; ++i) columns[i] = ((const Vector*)right)[i];
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      const Vector spread = left[row * STEP + term] - Vector{};
#pragma GCC unroll 4
      for (int i = 0; i < PANEL_VECTORS; ++i) fw_add_product(sums[row][i], spread, columns[i]);
    }
  }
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

// Four terms of four columns change places at a time, which any processor's shuffles can do.
template <int STEP, class T> INLINE void fw_turn_four(T* to, const T* from, i64 count) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), may_alias));
  for (i64 term = 0; term < count; term += 4, from += 4, to += 4 * fw_panel<T>::COLUMNS) {
    const Four a = *(Four*)from, b = *(Four*)(from + STEP), c = *(Four*)(from + 2 * STEP), d = *(Four*)(from + 3 * STEP);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) *(Four*)(to + i * fw_panel<T>::COLUMNS) = Four{a[i], b[i], c[i], d[i]};
  }
}

// One tile. For each run of terms the right factors are packed once, and stay in the second cache while strips of the
// left one pass by in the first. A strip's epilogue follows its last run at once.
//
// left(place, first, count, to) and each right(...) give a run of one row's or column's terms. If a factor is TURNED,
// they give one term of a run of rows or columns instead. finish(row, first, count, totals, stride) stores a row.
template <class C, class Left, class Right, class Finish>
INLINE void fw_panels(const fw_tile& tile, i64 height, i64 width, const Left& left, const Right& right, const Finish& finish) {
  typedef typename C::Element T;
  constexpr int COLUMNS = fw_panel<T>::COLUMNS, STEP = C::STEP, WIDTH = C::WIDTH, LINE = STEP + 16, GROUP = 8 * PANEL_ROWS;
  alignas(64) T strips[GROUP][LINE], four[4][LINE], line[GROUP], panels[C::PRODUCTS][WIDTH / COLUMNS][STEP][COLUMNS];
  alignas(64) typename C::Total totals[C::HEIGHT][C::PRODUCTS][WIDTH];
  const i64 rows = fw_fewer(height, tile.end - tile.row);
  i64 first = tile.first;
  if (rows > 0) do {
    const i64 count = fw_more(0, fw_fewer(STEP, tile.last - first));
    for (int product = 0; product < C::PRODUCTS; ++product) {
      const auto packed = panels[product];
      if (width % COLUMNS) __builtin_memset(packed[width / COLUMNS], 0, count * sizeof packed[0][0]);
      if constexpr (C::RIGHT_TURNED) {
        for (i64 term = 0; term < count; ++term)
          for (i64 at = 0; at < width; at += COLUMNS)
            right(product, first + term, tile.column + at, fw_fewer(COLUMNS, width - at), packed[at / COLUMNS][term]);
      } else {
        for (i64 at = 0; at < width; at += 4) {
          for (int i = 0; i < 4; ++i) right(product, tile.column + fw_fewer(at + i, width - 1), first, count, four[i]);
          fw_turn_four<LINE>(&packed[at / COLUMNS][0][at % COLUMNS], four[0], count);
        }
      }
    }
    for (i64 top = 0; top < rows; top += PANEL_ROWS) {
      const i64 strip = fw_fewer(PANEL_ROWS, rows - top), held = C::LEFT_TURNED ? top % GROUP : 0;
      if constexpr (C::LEFT_TURNED) {
        for (i64 term = 0; term < count * !held; ++term) {
          left(0, first + term, tile.row + top, fw_fewer(GROUP, rows - top), line);
          for (int row = 0; row < fw_fewer(GROUP, rows - top); ++row) strips[row][term] = line[row];
        }
      } else {
        for (i64 row = 0; row < strip; ++row) left(0, tile.row + top + row, first, count, strips[row]);
      }
      for (int product = 0; product < C::PRODUCTS; ++product)
        for (i64 at = 0; at < width; at += COLUMNS)
          for (i64 row = 0; row < strip; row += strip == PANEL_ROWS ? PANEL_ROWS : 1)
            (strip == PANEL_ROWS ? fw_multiply_panel<PANEL_ROWS, LINE, T, typename C::Total> : fw_multiply_panel<1, LINE, T, typename C::Total>)(
                strips[held + row], panels[product][at / COLUMNS][0], count, &totals[top + row][product][at], C::PRODUCTS * WIDTH, first == tile.first);
      for (i64 row = 0; row < strip * (first + STEP >= tile.last); ++row) finish(tile.row + top + row, tile.column, width, totals[top + row][0]);
    }
  } while ((first += STEP) < tile.last);
}
