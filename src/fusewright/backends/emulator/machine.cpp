// Runs a grid on the host, one cluster at a time, with each thread as a fiber.
//
// A thread runs until it must wait. A warp runs as far ahead as it can, and so does a block, so a missing
// barrier shows in one of the two orders. The caller runs one grid at a time.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef unsigned long long u64;
typedef void Entry(Machine*, const u64* slots);

enum { MOST_BLOCKS = 8, MOST_THREADS = 1024, STACK_BYTES = 1024 * 1024 };
enum State { READY, WAITING, SHUFFLE, BLOCK_BARRIER, CLUSTER_BARRIER, DONE };

struct Fiber {
  jmp_buf resume;
  char* stack;
  bool started, has_waited;
  State state;
  int line;  // of the barrier that it last came to
  int exchanges;  // a lane is at most one ahead of its warp, so two copies of what they exchange are enough
};

// The last write to an element of shared memory. Each barrier starts a new epoch.
struct Write { u64 block_epoch, cluster_epoch; int thread; };

struct Block {
  Fiber fibers[MOST_THREADS];
  u64 offered[2][MOST_THREADS];
  unsigned char* memory;
  Write* writes;
  u64 epoch;
  State state;
};

extern Machine machine __attribute__((visibility("hidden")));  // units.cpp ends with its definition
static void forget_accesses(int rank);
static Block blocks[MOST_BLOCKS];
static jmp_buf scheduler, failed;
static Entry* entry;
static const u64* slots;
static char* message;
static Overlap* overlap;
static int running, threads, width, first_block, capacity, allotted;
static u64 epochs, cluster_epoch, signals;
static bool backwards;

static Fiber& current() { return blocks[machine.rank].fibers[running]; }

static void fail(bool is_assertion, const char* format, ...) {
  const int start = is_assertion ? 0 : snprintf(message, 64, "thread %d of block %u ", running, machine.block.x);
  va_list values;
  va_start(values, format);
  vsnprintf(message + start, 400, format, values);
  va_end(values);
  _longjmp(failed, is_assertion ? 1 : 2);
}

static void pause(State state) {
  current().state = state;
  if (!_setjmp(current().resume)) _longjmp(scheduler, 1);
}

static void barrier(bool cluster, int line) {
  current().line = line;
  pause(cluster ? CLUSTER_BARRIER : BLOCK_BARRIER);
}

static const u64* exchange(u64 bits, int wanted) {
  const int first = running - machine.lane;
  if (wanted >= machine.warp_size || first + wanted >= threads) fail(false, "shuffles with a thread that does not exist");
  u64* offered = blocks[machine.rank].offered[current().exchanges++ % 2];
  offered[running] = bits;
  pause(SHUFFLE);
  return offered + first;
}

static void* shared(int rank, int start, int size, int count, bool writes) {
  if (rank < 0 || rank >= MOST_BLOCKS || blocks[rank].state == DONE)
    fail(false, "reads the shared memory of block %d of its cluster, which has ended or never was", rank);
  Block& owner = blocks[rank];
  for (Write* last = owner.writes + start; count--; last += size) {
    const bool is_own = rank == machine.rank;
    if (is_own ? last->block_epoch == owner.epoch && last->thread != running : last->cluster_epoch == cluster_epoch)
      fail(false, "%s shared memory that thread %d of block %d wrote, with no barrier between", writes ? "writes" : "reads",
           last->thread, first_block + rank);
    if (writes) *last = {owner.epoch, cluster_epoch, running};
  }
  return owner.memory + start;
}

static void wait_for_earlier() { machine.has_waited = current().has_waited = true; }

static void launch_dependents() { overlap->launches_dependents_early |= !machine.has_waited; }

static void access_early(const void* address, int bytes, bool may_write) {
  if (may_write) fail(false, "accesses an array that it writes before its wait for earlier kernels");
  for (int i = 0; i < overlap->count; ++i)
    if ((u64)address < overlap->written[i][1] && overlap->written[i][0] < (u64)address + bytes)
      fail(false, "reads what a running kernel may write, before its wait for that kernel");
}

static void live() {
  for (;;) {
    current().line = current().exchanges = 0;
    machine.has_waited = current().has_waited = !overlap->uses_pdl;
    entry(&machine, slots);
    if (!machine.has_waited) fail(false, "ends without a wait for earlier kernels");
    pause(DONE);
  }
}

static void enter(int rank, int thread) {
  machine.rank = rank, running = thread, machine.lane = thread % machine.warp_size;
  machine.has_waited = current().has_waited;
  machine.thread = {unsigned(thread % width), unsigned(thread / width)}, machine.block = {unsigned(first_block + rank), 0};
}

static void advance(int rank, int thread) {
  enter(rank, thread);
  Fiber& fiber = current();
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  static ucontext_t context;
  if (!fiber.stack && !(fiber.stack = (char*)malloc(STACK_BYTES))) fail(false, "got no memory for its stack");
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  fiber.started = true;
  setcontext(&context);
}

static int nth(int step, int count) { return backwards ? count - 1 - step : step; }

// The state that all of these threads are in.
static State together(int rank, int first, int count, const char* waiting) {
  const Fiber* fibers = blocks[rank].fibers;
  for (int thread = first; thread < first + count; ++thread)
    if (fibers[thread].state != fibers[first].state || fibers[thread].line != fibers[first].line) {
      enter(rank, thread);
      fail(false, "and thread %d take different paths to a %s", first, waiting);
    }
  return fibers[first].state;
}

// Whether some of its threads still wait for a signal. Those that have come to a barrier stay there.
static bool run_warp(int rank, int first, int count) {
  Fiber* lanes = blocks[rank].fibers + first;
  for (;;) {
    bool waits = false;
    for (int step = 0; step < count; ++step) {
      const int lane = nth(step, count);
      if (lanes[lane].state <= WAITING) advance(rank, first + lane);
      waits |= lanes[lane].state == WAITING;
    }
    if (waits || together(rank, first, count, "shuffle or barrier") != SHUFFLE) return waits;
    for (int lane = 0; lane < count; ++lane) lanes[lane].state = READY;
  }
}

static void release(Block& block) {
  block.epoch = ++epochs, block.state = READY;
  for (int thread = 0; thread < threads; ++thread) block.fibers[thread].state = READY;
}

static bool run_block(int rank) {
  const int size = machine.warp_size, warps = (threads + size - 1) / size;
  for (;; release(blocks[rank])) {
    bool waits = false;
    for (int step = 0; step < warps; ++step) {
      const int first = nth(step, warps) * size;
      waits |= run_warp(rank, first, threads - first < size ? threads - first : size);
    }
    if (waits || (blocks[rank].state = together(rank, 0, threads, "barrier")) != BLOCK_BARRIER) return waits;
  }
}

static void run_cluster(int size, int shared_bytes) {
  for (int rank = 0; rank < MOST_BLOCKS; ++rank) {
    blocks[rank].state = DONE;
    forget_accesses(rank);
    if (rank < size && shared_bytes) memset(blocks[rank].memory, machine.poison, shared_bytes);
  }
  do {
    cluster_epoch = ++epochs;
    for (int rank = 0; rank < size; ++rank) release(blocks[rank]);
    for (bool waits = true; waits;) {
      const u64 before = signals;
      waits = false;
      for (int step = 0; step < size; ++step) waits |= run_block(nth(step, size));
      if (waits && signals == before) fail(false, "is in a cluster that waits for a signal that never comes");
    }
    for (int rank = 1; rank < size; ++rank)
      if (blocks[rank].state != blocks[0].state) fail(false, "is in a cluster whose blocks take different paths to a barrier");
  } while (blocks[0].state != DONE);
}

// Returns 0; 1 for a failed assertion; 2 for a fault. `text` then has up to 512 bytes of message.
extern "C" int run(Entry* kernel, const u64* arguments, int grid, int cluster, int block_width, int block_height,
                   int shared_bytes, int is_backwards, int poison, int warp_size, Overlap* earlier, char* text) {
  entry = kernel, overlap = earlier, slots = arguments, message = text, backwards = is_backwards;
  width = block_width, threads = block_width * block_height, allotted = shared_bytes;
  machine.warp_size = warp_size, machine.poison = poison;
  if (const int status = _setjmp(failed)) {
    for (Block& block : blocks)
      for (Fiber& fiber : block.fibers) fiber.started = false;  // each was left in the middle of the kernel
    return status;
  }
  if (shared_bytes > capacity) {
    capacity = 0;
    for (Block& block : blocks) {
      free(block.memory), free(block.writes);
      // As aligned as a GPU's, since the host's compiler may copy a struct there by aligned vectors.
      block.memory = (unsigned char*)aligned_alloc(1024, (shared_bytes + 1023) / 1024 * 1024);
      block.writes = (Write*)calloc(shared_bytes, sizeof(Write));
      if (!block.memory || !block.writes) fail(false, "got no shared memory");
    }
    capacity = shared_bytes;
  }
  for (int step = 0; step < grid / cluster; ++step) {
    first_block = nth(step, grid / cluster) * cluster;
    run_cluster(cluster, shared_bytes);
  }
  return 0;
}
