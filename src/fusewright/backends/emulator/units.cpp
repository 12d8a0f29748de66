// The mbarriers, TMA and the tensor cores. Each does its work at once. The fragments' layouts are written out here as
// the PTX manual gives them, so that they check those of the back end's atoms.
#include <math.h>

static void* reach(int rank, unsigned offset, unsigned bytes) {
  if (blocks[rank].state == DONE) fail(false, "reaches block %d of its cluster, which has ended or never was", rank);
  if (offset + bytes > allotted || offset % (bytes & -bytes)) fail(false, "accesses %u bytes of shared memory at %u", bytes, offset);
  return blocks[rank].memory + offset;
}

static void* access(unsigned offset, unsigned bytes, Accessor by) {
  void* place = reach(machine.rank, offset, bytes);
  note_access(machine.rank, offset, by);
  return place;
}

static unsigned swizzled(unsigned offset) { return offset ^ (offset >> 7 & 7) << 4; }

struct Barrier { short count, pending; int bytes : 24; unsigned clock : 7, round : 1; };

static void start(unsigned at, int count) { *(Barrier*)reach(machine.rank, at, 8) = {(short)count, (short)count, 0, new_mbarrier_clock(), 0}; }

static void signal(int rank, unsigned at, int arrivals, int bytes) {
  Barrier& barrier = *(Barrier*)reach(rank, at, 8);
  barrier.pending -= arrivals, barrier.bytes += bytes, ++signals;
  if (barrier.pending < 0) fail(false, "arrives at a barrier that waits for no one");
  if (arrivals && rank == machine.rank) note_arrival(barrier.clock);
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.count, barrier.round ^= 1;
  note_phase(rank, barrier.clock);
}

static void track_copies(unsigned at) { note_cp_async_arrival(((Barrier*)reach(machine.rank, at, 8))->clock); }

static void wait(unsigned at, unsigned parity) {
  const Barrier& barrier = *(Barrier*)reach(machine.rank, at, 8);
  while (barrier.round == parity) pause(WAITING);
  note_wait(barrier.clock);
}

static void wait_for_flag(const int* flag, int value) {
  while (*flag != value) pause(WAITING);
}

static void set_flag(int* flag, int value) { *flag = value, ++signals; }

// In im2col mode, a box's lines walk the pixels between the two corners, and then those of the next image.
static void next_pixel(const TensorMap& map, long long (&first)[5]) {
  for (int axis = 1; axis <= map.spatial_axes; ++axis) {
    const auto [lower, upper, step] = map.im2col[axis - 1];
    if ((first[axis] += step) < map.shape[axis] + upper) return;
    first[axis] = lower;
  }
  ++first[map.spatial_axes + 1];
}

static void copy(int rank, unsigned to, const TensorMap& map, unsigned barrier, const int (&at)[5], const int* offsets) {
  const int size = map.strides[0];
  if (to % 1024 || at[0] * size % 16) fail(false, "copies a box that is not aligned");
  if (!offsets != !map.spatial_axes) fail(false, "copies in another mode than its tensor map's");
  for (int axis = 0; axis < map.spatial_axes; ++axis) {
    const bool is_between = map.im2col[axis].lower <= at[axis + 1] && at[axis + 1] < map.shape[axis + 1] + map.im2col[axis].upper;
    if (!is_between || offsets[axis] >> 16 / map.spatial_axes) fail(false, "has im2col coordinates or offsets that are out of range");
  }
  long long first[5] = {at[0], at[1], at[2], at[3], at[4]};
  for (int line = 0; line < map.height; ++line, next_pixel(map, first))
    for (int i = 0; i < 128 / size; ++i) {
      const char* from = map.start;
      bool inside = true;
      for (int axis = 0; axis < 5; ++axis) {
        const long long place = first[axis] + (axis == 0 ? i : axis <= map.spatial_axes ? offsets[axis - 1] : 0);
        from += place * map.strides[axis], inside &= 0 <= place && place < map.shape[axis];
      }
      void* element = reach(rank, swizzled(to + line * 128 + i * size), size);
      note_access(rank, swizzled(to + line * 128 + i * size), TMA);
      if (inside && !machine.has_waited) access_early(from, size, false);
      inside ? memcpy(element, from, size) : memset(element, 0, size);
    }
  signal(rank, barrier, 0, -128 * map.height);
}

// A format is that of a float with so many bits of exponent and mantissa, or with no exponent an integer's.
struct Format { const char* name; int bytes, exponent, mantissa; };

static double decoded(const Format& format, u64 bits) {
  if (!format.exponent) return format.name[0] == 'u' ? (double)bits : (signed char)bits;
  const int top = (1 << format.exponent) - 1, power = bits >> format.mantissa & top;
  const u64 one = 1ull << format.mantissa, digits = bits & (one - 1);
  double size = ldexp(power ? digits + one : digits, (power ? power : 1) - top / 2 - format.mantissa);
  if (power == top && (format.exponent != 4 || digits == one - 1)) size = digits ? NAN : INFINITY;
  return bits >> (8 * format.bytes - 1) ? -size : size;
}

static const Format formats[] = {{"int8", 1, 0, 0},     {"uint8", 1, 0, 0},    {"float8_e4m3fn", 1, 4, 3}, {"float8_e5m2", 1, 5, 2},
                                 {"float16", 2, 5, 10}, {"bfloat16", 2, 8, 7}, {"float32", 4, 8, 23},      {"float64", 8, 11, 52},
                                 {"widened", 4, 8, 23}};  // float32 that is summed in float64

static float known[6][1 << 16];

static int kind_of(const Operand& operand) {
  int kind = 0;
  while (strcmp(formats[kind].name, operand.dtype)) ++kind;
  if (formats[kind].bytes <= 2 && !known[kind][1])
    for (int bits = 0; bits < 1 << 8 * formats[kind].bytes; ++bits) known[kind][bits] = decoded(formats[kind], bits);
  return kind;
}

static inline double number_at(int kind, const unsigned char* at) {
  const int size = formats[kind].bytes;
  return size == 8 ? *(double*)at : size == 4 ? *(float*)at : known[kind][size == 2 ? *(unsigned short*)at : *at];
}

// What a warp's lanes exchange for one instruction. An operand has a row for each of M or N, and a column for each of K.
struct Exchanged {
  double a[16][32], b[256][32];
  unsigned short rows[32][8];
};
static Exchanged exchanged[MOST_BLOCKS][MOST_THREADS / 32][2];

static Exchanged& next_exchange() { return exchanged[machine.rank][running / machine.warp_size][current().exchanges % 2]; }

static void load_matrices(unsigned* words, unsigned row, bool transposes) {
  Exchanged& all = next_exchange();
  const int quad = machine.lane / 4, first = machine.lane % 4 * 2;
  memcpy(all.rows[machine.lane], access(row, 16, THREAD), 16);
  exchange(0, 0);
  for (int i = 0; i < 4; ++i) {
    const auto matrix = all.rows + 8 * i;
    words[i] = transposes ? matrix[first][quad] | matrix[first + 1][quad] << 16 : matrix[quad][first] | matrix[quad][first + 1] << 16;
  }
}

// Writes out a lane's share of 16 rows of an operand, and gives K. The made-up GPU's lanes hold four of K in one row.
static int spread(const Operand& operand, double (*matrix)[32]) {
  const int kind = kind_of(operand), size = formats[kind].bytes, lane = machine.lane, per_word = size < 4 ? 4 / size : 1;
  for (int i = 0; i < (machine.warp_size == 64 ? 4 : 16 / size); ++i) {
    const double x = number_at(kind, (const unsigned char*)operand.registers + i * size);
    if (machine.warp_size == 64) matrix[lane % 16][lane / 16 * 4 + i] = x;
    else matrix[lane / 4 + i / per_word % 2 * 8][(lane % 4 + i / per_word / 2 * 4) * per_word + i % per_word] = x;
  }
  return machine.warp_size == 64 ? 16 : 32 / size;
}

static inline void add_products(void* accumulator, int at, int kind, const double* row, const double* column, int depth) {
  double sums[4] = {};
  for (int k = 0; k < depth; k += 4)
    for (int i = 0; i < 4; ++i) sums[i] += row[k + i] * column[k + i];
  const double sum = sums[0] + sums[1] + (sums[2] + sums[3]);
  if (!formats[kind].exponent) ((unsigned*)accumulator)[at] += (int)sum;
  else if (formats[kind].bytes == 8 || formats[kind].name[0] == 'w') ((double*)accumulator)[at] += sum;
  else ((float*)accumulator)[at] += sum;
}

// A 16 x 16 tile.
static void mma_sync(void* accumulator, Operand a, Operand b) {
  Exchanged& all = next_exchange();
  const int depth = spread(a, all.a), kind = kind_of(a), lane = machine.lane;
  spread(b, all.b);
  exchange(0, 0);
  for (int i = 0; i < 256 / machine.warp_size; ++i) {
    const int row = machine.warp_size == 64 ? lane % 16 : lane / 4 + i / 2 % 2 * 8;
    const int column = machine.warp_size == 64 ? lane / 16 * 4 + i : i / 4 * 8 + lane % 4 * 2 + i % 2;
    add_products(accumulator, i, kind, all.a[row], all.b[column], depth);
  }
}

// One row or column of the operand that a descriptor points to.
static inline void described(const Operand& operand, int kind, unsigned mn, double* values) {
  const unsigned size = formats[kind].bytes, start = (operand.descriptor & 0x3fff) << 4;
  const unsigned to_block = (operand.descriptor >> 16 & 0x3fff) << 4, to_lines = (operand.descriptor >> 32 & 0x3fff) << 4;
  if (operand.descriptor >> 62 != 1 || start % 1024 >= 128) fail(false, "has a matrix descriptor that does not fit the swizzle");
  for (unsigned k = 0; k < 32 / size; k += operand.transposed ? 1 : PIECE_BYTES / size) {
    const unsigned line = operand.transposed ? k : mn, byte = (operand.transposed ? mn : k) * size;
    const unsigned at = swizzled(start + byte / 128 * to_block + line / 8 * to_lines + line % 8 * 128 + byte % 128);
    if (at >= allotted) fail(false, "has wgmma read shared memory at %u", at);
    note_access(machine.rank, at, WGMMA);
    for (unsigned i = 0; i < (operand.transposed ? 1 : PIECE_BYTES / size); ++i) values[k + i] = number_at(kind, blocks[machine.rank].memory + at + i * size);
  }
}

// The warp's lanes share the work of decoding the operands.
static void wgmma(void* accumulator, int columns, Operand a, Operand b, bool accumulates) {
  const int kinds[2] = {kind_of(a), kind_of(b)}, depth = 32 / formats[kinds[0]].bytes, lane = machine.lane;
  Exchanged& all = next_exchange();
  if (a.registers) spread(a, all.a);
  else if (lane < 16) described(a, kinds[0], running / 32 % 4 * 16 + lane, all.a[lane]);
  for (int column = lane; column < columns; column += 32) described(b, kinds[1], column, all.b[column]);
  exchange(0, 0);
  if (!accumulates) memset(accumulator, 0, columns / 2 * 4);
  for (int i = 0; i < columns / 2; ++i) add_products(accumulator, i, kinds[0], all.a[lane / 4 + i / 2 % 2 * 8], all.b[i / 4 * 8 + lane % 4 * 2 + i % 2], depth);
}

Machine machine = {{}, {}, 0, 0, 0, 0, false, wait_for_earlier, launch_dependents, access_early, barrier, exchange, shared, fail,
                   access, fence_proxy_async, start, signal, track_copies, wait, wait_for_flag, set_flag, copy,
                   load_matrices, mma_sync, wgmma};
