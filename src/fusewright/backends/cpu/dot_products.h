// The intrinsics of templates/dot_products.py. Where the CPU has an instruction for the operands' format,
// consecutive elements of K are grouped into 32-bit words. Elsewhere each stays a float32.
enum { BFLOAT16 = 1, SIGNED_BYTES };
template <int FORMAT> constexpr int fw_group_size() {
#if __AVX512BF16__ && __SSE4A__  // on Intel's cores, this instruction is no faster than the two FMAs
  if (FORMAT == BFLOAT16) return 2;
#endif
#if __AVX512VNNI__ || (__AVXVNNI__ && !__AVX512F__)
  if (FORMAT != BFLOAT16) return 4;
#endif
  return 1;
}

using fw_words = fw_vector<u32, sizeof(fw_panel<float>::Vector) / 4>;

template <int FIRST, class V, int... I> INLINE V fw_every_second(V a, V b, fw_sequence<I...>) {
  return fw_pick<(2 * I + FIRST)...>(a, b);
}

// Makes words of the float32 elements in `parts`, one from each. VNNI takes A's bytes as unsigned, so they gain
// 128. The earlier bfloat16 is the high half, which the instruction adds first.
template <int FORMAT, bool IS_A> struct fw_grouping {
  static constexpr int SIZE = fw_group_size<FORMAT>(), LANES = PANEL_BYTES / 4;
  fw_words least = fw_words{} - 1;  // of the magnitudes' bits, doubled and less one, so that zero counts as the greatest
  ALWAYS_INLINE fw_words words(const fw_words* parts) {
    if constexpr (FORMAT == BFLOAT16) {
      UNROLLED
      for (int i = 0; i < SIZE; ++i) least = 2 * parts[i] - 1 < least ? 2 * parts[i] - 1 : least;
      return parts[0] & 0xffff0000u | parts[1] >> 16;
    } else {
      fw_words all = {};
      UNROLLED
      for (int i = 0; i < SIZE; ++i) all |= ((fw_words)((fw_vector<float, LANES>)parts[i] + 0x1.8p23f) & 0xff) << 8 * i;
      return IS_A ? all ^ 0x80808080u : all;
    }
  }
  // The instruction flushes subnormal numbers. Products of numbers from 2^-56 up are multiples of 2^-126, and so have none.
  ALWAYS_INLINE bool has_tiny() const {
    bool found = false;
    for (int i = 0; FORMAT == BFLOAT16 && i < LANES; ++i) found |= least[i] < ((127u - 56) << 24) - 1;
    return found;
  }
};

// A step of the microkernel on words. With `EXACT`, it takes each pair of bfloat16 apart, for two FMAs.
template <int FORMAT, bool EXACT> struct fw_dot_step {
  typedef typename fw_panel<float>::Vector Vector;
  static ALWAYS_INLINE Vector start(const float* b, i64 count, int i) {
    return FORMAT == SIGNED_BYTES ? ((const Vector*)(b + count * fw_panel<float>::COLUMNS))[i] : Vector{};
  }
  static ALWAYS_INLINE Vector spread(const float& a) { return (Vector)(fw_bitcast<u32>(a) - fw_words{}); }
  static ALWAYS_INLINE void add(Vector& total, Vector a, Vector b) {
    if constexpr (EXACT) {
      fw_add_product(total, (Vector)((fw_words)a & 0xffff0000u), (Vector)((fw_words)b & 0xffff0000u));
      fw_add_product(total, (Vector)((fw_words)a << 16), (Vector)((fw_words)b << 16));
    } else if constexpr (FORMAT == BFLOAT16) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    } else if constexpr (PANEL_BYTES == 64) {
      asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    } else {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
    }
  }
  template <class Sums> static ALWAYS_INLINE Sums result(Vector sum) { return (Sums)sum; }
};

// Groups rows in which K is contiguous. Each has room for a multiple of 64 elements.
template <int FORMAT, bool IS_A, int LINE>
static __attribute__((noinline)) void fw_group_rows(float* to, float* from, i64 rows, i64 depth, i32* tiny) {
  fw_grouping<FORMAT, IS_A> grouping;
  constexpr int LANES = grouping.LANES;
  if constexpr (grouping.SIZE == 2) {
    for (i64 row = 0; row < rows; ++row, to += LINE, from += LINE) {
      for (i64 k = depth; k % (2 * LANES); ++k) from[k] = 0;
      for (i64 k = 0; k < depth; k += 2 * LANES) {
        const auto a = (fw_words)fw_load_vector<float, LANES>(from + k), b = (fw_words)fw_load_vector<float, LANES>(from + k + LANES);
        const fw_words parts[] = {fw_every_second<0>(a, b, fw_up_to<LANES>()), fw_every_second<1>(a, b, fw_up_to<LANES>())};
        fw_store_vector(to + k / 2, grouping.words(parts));
      }
    }
    *tiny |= grouping.has_tiny();
  }
}
// Rows of bytes are words already. Without VNNI, they become float32.
template <int FORMAT, bool IS_A, int LINE>
static __attribute__((noinline)) void fw_group_rows(float* to, i8* from, i64 rows, i64 depth, i32*) {
  constexpr int SIZE = fw_group_size<FORMAT>(), LANES = PANEL_BYTES / 4;
  for (i64 row = 0; row < rows; ++row, to += LINE, from += LINE) {
    for (i64 k = depth; k % SIZE; ++k) from[k] = 0;
    for (i64 k = 0; k < depth; k += SIZE * LANES) {
      if constexpr (SIZE == 1) fw_store_vector(to + k, __builtin_convertvector(fw_load_vector<i32, LANES>(from + k), fw_vector<float, LANES>));
      else fw_store_vector(to + k / SIZE, (fw_words)fw_load_vector<i8, PANEL_BYTES>(from + k) ^ (IS_A ? 0x80808080u : 0));
    }
  }
}

// Groups a matrix whose rows are the elements of K, and of whose columns `count` are in use. A width of 0 is a panel's.
template <int FORMAT, bool IS_A, int GIVEN_WIDTH>
static __attribute__((noinline)) void fw_group_columns(float* matrix, i64 count, i64 depth, i32* tiny) {
  fw_grouping<FORMAT, IS_A> grouping;
  constexpr int SIZE = grouping.SIZE, LANES = grouping.LANES, WIDTH = GIVEN_WIDTH ? GIVEN_WIDTH : fw_panel<float>::COLUMNS;
  if constexpr (SIZE > 1) {
    for (i64 k = 0; count < WIDTH && k < depth; ++k) __builtin_memset(matrix + k * WIDTH + count, 0, 4 * (WIDTH - count));
    for (i64 k = depth; k % SIZE; ++k) __builtin_memset(matrix + k * WIDTH, 0, 4 * WIDTH);
    for (i64 k = 0; k < depth; k += SIZE) {
      UNROLLED
      for (int column = 0; column < WIDTH; column += LANES) {
        fw_words parts[SIZE];
        UNROLLED
        for (int i = 0; i < SIZE; ++i) parts[i] = (fw_words)fw_load_vector<float, LANES>(matrix + (k + i) * WIDTH + column);
        fw_store_vector(matrix + k / SIZE * WIDTH + column, grouping.words(parts));
      }
    }
    *tiny |= grouping.has_tiny();
  }
}

// The row after a panel's words gets what cancels the 128 that A's bytes gained.
template <int FORMAT> static __attribute__((noinline)) void fw_finish_panel(float* b, i64 depth) {
  if constexpr (fw_group_size<FORMAT>() == 4) {
    typedef typename fw_panel<float>::Vector Vector;
    Vector sums[PANEL_VECTORS] = {}, *row = (Vector*)b;
    for (i64 k = 0; k < depth; k += 4, row += PANEL_VECTORS) {
      UNROLLED
      for (int i = 0; i < PANEL_VECTORS; ++i) fw_dot_step<FORMAT, false>::add(sums[i], (Vector)(fw_words{} + 0x80808080u), row[i]);
    }
    for (int i = 0; i < PANEL_VECTORS; ++i) row[i] = (Vector)-(fw_words)sums[i];
  }
}

template <int FORMAT, int DOWN, int ALONG, class Sum>
INLINE void fw_multiply_groups(const float* a, const float* b, i64 rows, i64 depth, Sum* accumulator, i64 stride, bool first, i64* queue, const i32* tiny) {
  constexpr int SIZE = fw_group_size<FORMAT>();
  const i64 count = (depth + SIZE - 1) / SIZE;
  if constexpr (SIZE == 1) fw_multiply_panel<DOWN, ALONG>(a, b, rows, depth, accumulator, stride, first, queue);
  else if (FORMAT == BFLOAT16 && (tiny[0] || tiny[1]))
    fw_multiply_strips<fw_dot_step<FORMAT, FORMAT == BFLOAT16>, DOWN, ALONG>(a, b, rows, count, accumulator, stride, first, queue);
  else fw_multiply_strips<fw_dot_step<FORMAT, false>, DOWN, ALONG>(a, b, rows, count, accumulator, stride, first, queue);
}
