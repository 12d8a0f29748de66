// Threads and cp.async access shared memory through the generic proxy, and TMA and wgmma through the async proxy.
// PTX orders a generic access before an async one only if a fence.proxy.async lies on a path of synchronisation
// from one to the other. Vector clocks follow those paths through a block's mbarriers.
//
// The other direction needs no fence, since waiting for TMA or wgmma implies one.

// An agent is a thread, or a thread's cp.async operations, which the thread's own fences and arrivals do not order.
// Their numbers are 2 * thread and 2 * thread + 1.
enum { PIPELINE_THREADS = 640, AGENTS = 2 * PIPELINE_THREADS, MOST_MBARRIERS = 64, PIECE_BYTES = 16, PIECES = 16384 };

// For each agent, its accesses before `ordered` happen before this point. Those before `fenced` do so through a fence.
struct Clock { unsigned ordered[AGENTS], fenced[AGENTS]; };

// The time is 0 if there was none.
struct GenericAccess { unsigned time, agent; };

struct Proxies {
  Clock threads[PIPELINE_THREADS], arriving[MOST_MBARRIERS], completed[MOST_MBARRIERS];
  GenericAccess last[PIECES];
  unsigned now, mbarriers;
  int followed;  // the number of threads whose clocks are in use
  bool has_accesses;
};

static Proxies proxies[MOST_BLOCKS];

// A larger block may use mbarriers, but not the async proxy.
static bool is_followed() { return threads <= PIPELINE_THREADS; }

static void clear(Clock& clock, int agents) { memset(clock.ordered, 0, 4 * agents), memset(clock.fenced, 0, 4 * agents); }

static void forget_accesses(int rank) {
  Proxies& block = proxies[rank];
  if (block.now || block.mbarriers) {
    for (int thread = 0; thread < block.followed; ++thread) clear(block.threads[thread], 2 * block.followed);
    for (unsigned i = 0; i < block.mbarriers; ++i) clear(block.arriving[i], AGENTS), clear(block.completed[i], AGENTS);
  }
  block.now = block.mbarriers = 0, block.followed = is_followed() ? threads : 0;
  if (block.has_accesses) memset(block.last, 0, sizeof block.last);
  block.has_accesses = false;
}

static void join(Clock& __restrict into, const Clock& __restrict other) {
  for (int agent = 0, agents = (2 * threads + 7) & ~7; agent < agents; ++agent) {
    into.ordered[agent] = into.ordered[agent] > other.ordered[agent] ? into.ordered[agent] : other.ordered[agent];
    into.fenced[agent] = into.fenced[agent] > other.fenced[agent] ? into.fenced[agent] : other.fenced[agent];
  }
}

static unsigned new_mbarrier_clock() {
  Proxies& block = proxies[machine.rank];
  if (block.mbarriers == MOST_MBARRIERS) fail(false, "has more mbarriers than the emulator follows");
  return block.mbarriers++;
}

static void note_arrival(unsigned mbarrier) {
  if (!is_followed()) return;
  Proxies& block = proxies[machine.rank];
  block.threads[running].ordered[2 * running] = ++block.now + 1;
  join(block.arriving[mbarrier], block.threads[running]);
}

static void note_cp_async_arrival(unsigned mbarrier) {
  if (!is_followed()) return;
  Proxies& block = proxies[machine.rank];
  block.arriving[mbarrier].ordered[2 * running + 1] = ++block.now + 1;
}

static void note_phase(int rank, unsigned mbarrier) { proxies[rank].completed[mbarrier] = proxies[rank].arriving[mbarrier]; }

static void note_wait(unsigned mbarrier) {
  if (is_followed()) join(proxies[machine.rank].threads[running], proxies[machine.rank].completed[mbarrier]);
}

static void fence_proxy_async() {
  if (!is_followed()) fail(false, "has more threads than the emulator follows through the async proxy");
  Proxies& block = proxies[machine.rank];
  Clock& clock = block.threads[running];
  clock.ordered[2 * running] = ++block.now + 1;
  memcpy(clock.fenced, clock.ordered, 2 * threads * sizeof(unsigned));
}

static inline void note_access(int rank, unsigned offset, Accessor by) {
  GenericAccess& last = proxies[rank].last[offset / PIECE_BYTES];
  if (by == THREAD || by == CP_ASYNC) {
    proxies[rank].has_accesses = true;
    last = {proxies[rank].now + 1, unsigned(2 * running + (by == CP_ASYNC))};
  } else if (last.time && (!is_followed() || rank != machine.rank || last.time >= proxies[rank].threads[running].fenced[last.agent])) {
    fail(false, "has %s shared memory at %u after %sthread %u accessed it, with no fence.proxy.async between",
         by == TMA ? "TMA write" : "wgmma read", offset, last.agent % 2 ? "a cp.async of " : "", last.agent / 2);
  }
}
