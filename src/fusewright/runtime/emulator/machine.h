// What a kernel sees of the emulated GPU. Each kernel's library gets it from machine.cpp.
struct Dim { unsigned x, y; };

struct Machine {
  Dim thread, block;     // of the thread that is running
  int rank;              // its block's place in the cluster
  unsigned char poison;  // what memory holds before it is written
  void (*barrier)(bool cluster, int line);
  unsigned long long (*shuffle)(unsigned long long bits, int lanes);
  void* (*shared)(int rank, int start, int size, int count, bool writes);
  void (*fail)(bool is_assertion, const char* format, ...);  // never returns
};
