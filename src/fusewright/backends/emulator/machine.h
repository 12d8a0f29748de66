// What a kernel sees of the emulated GPU. Each kernel's library gets it from machine.cpp.
struct Dim { unsigned x, y; };

// An array for the copy engine. Its axes run from the innermost, and its strides count bytes.
struct Map { const char* start; long long shape[5], strides[5], height, spare[4]; };

// What accesses shared memory. The first two use the generic proxy, and the others the async proxy.
enum Accessor { THREAD, CP_ASYNC, TMA, WGMMA };

// A factor in shared memory, and the first of a thread's rows or columns in it.
struct Factor { const char* dtype; unsigned start, place; bool transposed; Accessor reader; };

// The units beside the threads, in engines.cpp. They reach shared memory by its bytes' offsets.
struct Engines {
  void* (*access)(unsigned offset, unsigned bytes, Accessor by);
  void (*fence_proxy_async)();
  void (*start)(unsigned barrier, int count);
  void (*signal)(int rank, unsigned barrier, int arrivals, int bytes);
  void (*track_copies)(unsigned barrier);  // its phase ends only after this thread's cp.async operations
  void (*wait)(unsigned barrier, unsigned parity);
  void (*copy)(int rank, unsigned to, const Map& map, unsigned barrier, const int (&at)[5]);
  void (*multiply)(void* totals, int columns, Factor left, Factor right, int most_terms);
  void (*weigh)(float* sums, int columns, const void* weights, int terms, Factor right);
};

struct Machine {
  Dim thread, block;     // of the thread that is running
  int rank;              // its block's place in the cluster
  unsigned char poison;  // what memory holds before it is written
  void (*barrier)(bool cluster, int line);
  unsigned long long (*shuffle)(unsigned long long bits, int lanes);
  void* (*shared)(int rank, int start, int size, int count, bool writes);
  void (*fail)(bool is_assertion, const char* format, ...);  // never returns
  const Engines* engines;
};
