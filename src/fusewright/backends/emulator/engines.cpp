// The barriers in shared memory, the copy engine and the tensor cores. Each does its work at once.
#include <math.h>

static void* reach(int rank, unsigned offset, unsigned bytes) {
  if (blocks[rank].state == DONE) fail(false, "reaches block %d of its cluster, which has ended or never was", rank);
  if (offset + bytes > allotted || offset % bytes) fail(false, "accesses %u bytes of shared memory at %u", bytes, offset);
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

static void copy(int rank, unsigned to, const Map& map, unsigned barrier, const int (&at)[5]) {
  const int size = map.strides[0];
  if (to % 1024 || at[0] * size % 16) fail(false, "copies a box that is not aligned");
  for (int line = 0; line < map.height; ++line)
    for (int i = 0; i < 128 / size; ++i) {
      const char* from = map.start;
      bool inside = true;
      for (int axis = 0; axis < 5; ++axis) {
        const long long place = at[axis] + (axis == 0 ? i : axis == 1 ? line : 0);
        from += place * map.strides[axis], inside &= 0 <= place && place < map.shape[axis];
      }
      void* element = reach(rank, swizzled(to + line * 128 + i * size), size);
      note_access(rank, swizzled(to + line * 128 + i * size), TMA);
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
                                 {"float16", 2, 5, 10}, {"bfloat16", 2, 8, 7}, {"float32", 4, 8, 23},      {"float64", 8, 11, 52}};

static float known[6][1 << 16];

static int kind_of(const Factor& factor) {
  int kind = 0;
  while (strcmp(formats[kind].name, factor.dtype)) ++kind;
  if (formats[kind].bytes <= 2 && !known[kind][1])
    for (int bits = 0; bits < 1 << 8 * formats[kind].bytes; ++bits) known[kind][bits] = decoded(formats[kind], bits);
  return kind;
}

static inline double number_at(int kind, const unsigned char* at) {
  const int size = formats[kind].bytes;
  return size == 8 ? *(double*)at : size == 4 ? *(float*)at : known[kind][size == 2 ? *(unsigned short*)at : *at];
}

// One row's or column's terms, and their number.
static int terms_of(const Factor& factor, int kind, unsigned place, double* terms) {
  const int size = formats[kind].bytes, count = 128 / size;
  const unsigned first = factor.start + (factor.transposed ? place / count * count * 128 + place % count * size : place * 128);
  const unsigned step = factor.transposed ? 128 : size;
  reach(machine.rank, swizzled(first + (count - 1) * step), size);
  for (int term = 0; term < count; term += factor.transposed ? 1 : PIECE_BYTES / size)
    note_access(machine.rank, swizzled(first + term * step), factor.reader);
  for (int term = 0; term < count; ++term) terms[term] = number_at(kind, blocks[machine.rank].memory + swizzled(first + term * step));
  return count;
}

// A thread has two neighbours in each 8 columns, of two rows that are 8 apart.
static void multiply(void* totals, int columns, Factor left, Factor right, int most_terms) {
  const int kinds[2] = {kind_of(left), kind_of(right)};
  double rows[2][128], column[128];
  for (int half = 0; half < 2; ++half) terms_of(left, kinds[0], left.place + 8 * half, rows[half]);
  for (int own = 0; own < columns / 4; ++own) {
    const int count = terms_of(right, kinds[1], right.place + own / 2 * 8 + own % 2, column);
    for (int half = 0; half < 2; ++half) {
      double sum = 0;
      for (int term = 0; term < count && term < most_terms; ++term) sum += rows[half][term] * column[term];
      const int at = own / 2 * 4 + half * 2 + own % 2;
      if (strstr(left.dtype, "int")) ((unsigned*)totals)[at] += (int)sum;
      else if (count == 16) ((double*)totals)[at] += sum;
      else ((float*)totals)[at] += sum;
    }
  }
}

// The weights are four threads', each in the order of a thread's totals. A line of the factor is one term.
static void weigh(float* sums, int columns, const void* weights, int terms, Factor right) {
  const int kind = kind_of(right), size = formats[kind].bytes;
  double rows[2][256];
  for (int i = 0; i < 2 * terms; ++i) {
    const int term = i / 2, own = term / 8 * 4 + i % 2 * 2 + term % 2;
    rows[i % 2][term] = number_at(kind, (const unsigned char*)weights + (term % 8 / 2 * terms / 2 + own) * size);
  }
  for (int own = 0; own < columns / 4; ++own) {
    const unsigned byte = (right.place + own / 2 * 8 + own % 2) * size, first = right.start + byte / 128 * terms * 128 + byte % 128;
    reach(machine.rank, swizzled(first + (terms - 1) * 128), size);
    double both[2] = {};
    for (int term = 0; term < terms; ++term) {
      const double x = number_at(kind, blocks[machine.rank].memory + swizzled(first + term * 128));
      note_access(machine.rank, swizzled(first + term * 128), right.reader);
      both[0] += rows[0][term] * x, both[1] += rows[1][term] * x;
    }
    for (int half = 0; half < 2; ++half) sums[own / 2 * 4 + half * 2 + own % 2] += both[half];
  }
}

const Engines engines = {access, fence_proxy_async, start, signal, track_copies, wait, copy, multiply, weigh};
