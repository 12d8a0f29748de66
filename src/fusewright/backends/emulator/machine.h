// What a kernel sees of the emulated GPU. Each kernel's library gets it from machine.cpp.
struct Dim { unsigned x, y; };

// An array for TMA. Its axes run from the innermost, and its strides count bytes.
struct TensorMap { const char* start; long long shape[5], strides[5]; int height, spatial_axes; struct { short lower, upper, step; } im2col[5]; };

// What accesses shared memory. The first two use the generic proxy, and the others the async proxy.
enum Accessor { THREAD, CP_ASYNC, TMA, WGMMA };

// An MMA's operand: a thread's registers, or a descriptor of a matrix in shared memory.
struct Operand {
  const char* dtype;
  bool transposed;
  const void* registers;
  unsigned long long descriptor;
  Operand(const char* dtype, int transposed, const void* registers) : dtype(dtype), transposed(transposed), registers(registers) {}
  Operand(const char* dtype, int transposed, unsigned long long descriptor) : dtype(dtype), transposed(transposed), registers(), descriptor(descriptor) {}
};

// With PDL, earlier kernels may still be running when a launch starts.
struct Overlap {
  bool uses_pdl;
  bool launches_dependents_early;  // set if a thread does so before its wait
  int count;
  const unsigned long long (*written)[2];  // the ranges of addresses that the running kernels may write
};

struct Machine {
  Dim thread, block;     // of the thread that is running
  int rank;              // its block's place in the cluster
  int lane, warp_size;
  unsigned char poison;  // what memory holds before it is written
  bool has_waited;       // whether the thread has waited for earlier kernels, or was launched after they ended
  void (*wait_for_earlier)();
  void (*launch_dependents)();
  void (*access_early)(const void* address, int bytes, bool may_write);
  void (*barrier)(bool cluster, int line);
  // Waits for the warp, and gives what each lane offered. The lane `wanted` must exist.
  const unsigned long long* (*exchange)(unsigned long long bits, int wanted);
  void* (*shared)(int rank, int start, int size, int count, bool writes);
  void (*fail)(bool is_assertion, const char* format, ...);  // never returns
  // The units beside the threads, in units.cpp. They reach shared memory by its bytes' offsets.
  void* (*access)(unsigned offset, unsigned bytes, Accessor by);
  void (*fence_proxy_async)();
  void (*start)(unsigned barrier, int count);
  void (*signal)(int rank, unsigned barrier, int arrivals, int bytes);
  void (*track_copies)(unsigned barrier);  // its phase ends only after this thread's cp.async operations
  void (*wait)(unsigned barrier, unsigned parity);
  void (*wait_for_flag)(const int* flag, int value);  // which only a thread of this cluster can still set
  void (*set_flag)(int* flag, int value);
  void (*copy)(int rank, unsigned to, const TensorMap& map, unsigned barrier, const int (&at)[5], const int* offsets);
  void (*load_matrices)(unsigned* words, unsigned row, bool transposes);
  void (*mma_sync)(void* accumulator, Operand a, Operand b);
  void (*wgmma)(void* accumulator, int columns, Operand a, Operand b, bool accumulates);
};
