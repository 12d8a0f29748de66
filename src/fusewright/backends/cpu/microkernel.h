// The intrinsics of templates/microkernel.py. An accumulator of PANEL_ROWS rows and PANEL_VECTORS vectors fills the registers.
#if __AVX512F__
enum { PANEL_BYTES = 64, PANEL_ROWS = 12, PANEL_VECTORS = 2 };
#elif __AVX__
enum { PANEL_BYTES = 32, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#else
enum { PANEL_BYTES = 16, PANEL_ROWS = 6, PANEL_VECTORS = 2 };
#endif
template <class T> struct fw_panel {
  static constexpr int ROWS = PANEL_ROWS, COLUMNS = PANEL_BYTES / sizeof(T) * PANEL_VECTORS;
  typedef T Vector __attribute__((vector_size(PANEL_BYTES), may_alias));
};

INLINE i32 fw_panel_rows() { return fw_panel<float>::ROWS; }

template <int BYTES> INLINE i32 fw_panel_columns() { return fw_panel<char>::COLUMNS / BYTES; }

// A prefetch queue is these words and then its addresses. The interval is a mask of the steps between two prefetches.
struct fw_queue {
  enum { COUNT, ISSUED, INTERVAL, LINES, CAPACITY = 4096 };
};

INLINE void fw_queue_clear(i64* queue) { queue[fw_queue::COUNT] = queue[fw_queue::ISSUED] = 0, queue[fw_queue::INTERVAL] = -1; }

INLINE void fw_queue_prefetch(i64* queue, const void* line) {
  i64& count = queue[fw_queue::COUNT];
  ((const void**)(queue + fw_queue::LINES))[count] = line, count += count < fw_queue::CAPACITY - 1;
}

INLINE void fw_queue_flush(i64* queue) {
  for (i64 i = 0; i < queue[fw_queue::COUNT]; ++i) fw_prefetch(((const void**)(queue + fw_queue::LINES))[i]);
  fw_queue_clear(queue);
}

INLINE void fw_queue_spread(i64* queue, i64 steps) {
  queue[fw_queue::INTERVAL] = 4 * queue[fw_queue::COUNT] <= steps ? 3 : 2 * queue[fw_queue::COUNT] <= steps;
}

template <class Vector> INLINE void fw_add_product(Vector& total, Vector a, Vector b) {
#if __FMA__
  if constexpr (sizeof(a[0]) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
  total += a * b;
#endif
}

// What the microkernel does with one element of K. The steps in dot_products.h take several.
template <class T> struct fw_step {
  typedef typename fw_panel<T>::Vector Vector;
  static ALWAYS_INLINE Vector start(const T*, i64, int) { return Vector{}; }
  static ALWAYS_INLINE Vector spread(const T& a) { return a - Vector{}; }
  static ALWAYS_INLINE void add(Vector& total, Vector a, Vector b) { fw_add_product(total, a, b); }
  template <class Sums> static ALWAYS_INLINE Sums result(Vector sum) { return __builtin_convertvector(sum, Sums); }
};

// Sums `count` steps of K from zero, and adds that to the accumulator, or overwrites it if they are the `first`. They
// are so few that sums of bytes' products are exact. A's strides are DOWN along M and ALONG along K.
template <class Step, int ROWS, int DOWN, int ALONG, class T, class Sum>
static __attribute__((noinline)) void fw_microkernel(const T* a, const T* b, i64 count, Sum* accumulator, i64 stride, bool first, i64* queue) {
  typedef typename fw_panel<T>::Vector Vector;
  typedef typename fw_panel<Sum>::Vector Sums;
  Vector sums[ROWS][PANEL_VECTORS];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * PANEL_VECTORS; ++i) sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = Step::start(b, count, i % PANEL_VECTORS);
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * PANEL_VECTORS; ++i) __builtin_prefetch((Sums*)(accumulator + i / PANEL_VECTORS * stride) + i % PANEL_VECTORS);
  const void **lines = (const void**)(queue + fw_queue::LINES), **line = lines + queue[fw_queue::ISSUED], **end = lines + queue[fw_queue::COUNT];
  const i64 interval = queue[fw_queue::INTERVAL];
#pragma GCC unroll 2
  for (i64 k = 0; k < count; ++k, b += fw_panel<T>::COLUMNS) {
    Vector columns[PANEL_VECTORS];
    if (!(k & interval) && line < end) fw_prefetch(*line++);
#pragma GCC unroll 4
    for (int i = 0; i < PANEL_VECTORS; ++i) columns[i] = ((const Vector*)b)[i];
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; ++row) {
      const Vector spread = Step::spread(a[row * DOWN + k * ALONG]);
#pragma GCC unroll 4
      for (int i = 0; i < PANEL_VECTORS; ++i) Step::add(sums[row][i], spread, columns[i]);
    }
  }
  queue[fw_queue::ISSUED] = line - lines;
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * PANEL_VECTORS; ++i) {
    Sums& total = ((Sums*)(accumulator + i / PANEL_VECTORS * stride))[i % PANEL_VECTORS];
    const Sums added = Step::template result<Sums>(sums[i / PANEL_VECTORS][i % PANEL_VECTORS]);
    if constexpr (Sum(0.5) == 0) {  // integers wrap
      typedef u32 Bits __attribute__((vector_size(PANEL_BYTES)));
      total = first ? added : (Sums)((Bits)total + (Bits)added);
    } else {
      total = first ? added : total + added;
    }
  }
}

template <class Step, int DOWN, int ALONG, class T, class Sum>
INLINE void fw_multiply_strips(const T* a, const T* b, i64 rows, i64 depth, Sum* accumulator, i64 stride, bool first, i64* queue) {
  for (i64 row = 0, strip; row < rows; row += strip) {
    const i64 left = rows - row;
    strip = left >= PANEL_ROWS && left != 8 ? PANEL_ROWS : left >= 4 ? 4 : left >= PANEL_ROWS / 3 ? PANEL_ROWS / 3 : 1;
    const auto multiply = strip == PANEL_ROWS ? fw_microkernel<Step, PANEL_ROWS, DOWN, ALONG, T, Sum>
                          : strip == 4        ? fw_microkernel<Step, 4, DOWN, ALONG, T, Sum>
                          : strip > 1         ? fw_microkernel<Step, PANEL_ROWS / 3, DOWN, ALONG, T, Sum>
                                              : fw_microkernel<Step, 1, DOWN, ALONG, T, Sum>;
    multiply(a + row * DOWN, b, depth, accumulator + row * stride, stride, first, queue);
  }
}

template <int DOWN, int ALONG, class T, class Sum>
INLINE void fw_multiply_panel(const T* a, const T* b, i64 rows, i64 depth, Sum* accumulator, i64 stride, bool first, i64* queue) {
  fw_multiply_strips<fw_step<T>, DOWN, ALONG>(a, b, rows, depth, accumulator, stride, first, queue);
}

template <int... I> struct fw_sequence {};

template <int COUNT, int... I> INLINE auto fw_up_to() {
  if constexpr (COUNT == 0) return fw_sequence<I...>();
  else return fw_up_to<COUNT - 1, COUNT - 1, I...>();
}

template <int FIRST, class Vector, int... I> INLINE Vector fw_interleaved(Vector a, Vector b, fw_sequence<I...>) {
  return Vector{(I % 2 ? b : a)[FIRST + I / 2]...};
}

// Transposes square blocks in registers. Only AVX-512 interleaves more than 16 bytes in one instruction.
template <int LINE, class T> static __attribute__((noinline)) void fw_transpose_into_panel(T* to, const T* from, i64 depth) {
  constexpr int COUNT = fw_panel<T>::COLUMNS < 16 ? fw_panel<T>::COLUMNS : 16, SIDE = (PANEL_BYTES == 64 ? 64 : 16) / sizeof(T);
  typedef T Vector __attribute__((vector_size(SIDE * sizeof(T)), may_alias));
  for (i64 k = 0; k < depth; k += SIDE)
#pragma GCC unroll 4
    for (int column = 0; column < COUNT; column += SIDE) {
      Vector now[SIDE], next[SIDE];
#pragma GCC unroll 16
      for (int i = 0; i < SIDE; ++i) now[i] = *(const Vector*)(from + (column + i) * LINE + k);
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
      for (int i = 0; i < SIDE; ++i) *(Vector*)(to + (k + i) * fw_panel<T>::COLUMNS + column) = now[i];
    }
}
