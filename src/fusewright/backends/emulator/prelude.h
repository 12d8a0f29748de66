// What CUDA provides to a kernel, for the host. Every array checks its bounds, and starts as poison.
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ static inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define __syncthreads() machine->barrier(false, __LINE__)
#define fw_cluster_barrier() machine->barrier(true, __LINE__)
#define fw_cluster_meet() machine->barrier(true, __LINE__)
#define fw_wait_for_earlier_kernels() (machine->wait_for_earlier(), true)
#define fw_launch_dependents() machine->launch_dependents()
#define __builtin_assume(fact)

static Machine* machine;
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };

static inline void __assertfail(const char* text, const char*, int, const char*, int) { machine->fail(true, "%s", text); }
static inline void atomicAdd(unsigned long long* to, unsigned long long x) { *to += x; }
static inline void atomicMax(long long* to, long long x) { *to = *to < x ? x : *to; }

template <class T> T __shfl_xor_sync(unsigned, T x, int lanes) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = machine->exchange(bits, machine->lane ^ lanes)[machine->lane ^ lanes];
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

static void outside(const char* memory, long long index, long long first, long long end) {
  machine->fail(false, "accesses element %lld of an array in %s memory that has %lld to %lld", index, memory, first, end - 1);
}

static void require_alignment(unsigned long long address, int size) {
  if (address % size) machine->fail(false, "accesses %d bytes at an address that is no multiple of that", size);
}

template <class T, int N> struct Private {
  T elements[N];
  Private() { __builtin_memset(elements, machine->poison, sizeof elements); }
  T& operator[](long long i) {
    if (i < 0 || i >= N) outside("private", i, 0, N);
    return elements[i];
  }
};

template <class T> constexpr bool is_const = false;
template <class T> constexpr bool is_const<const T> = true;

// A pointer to element `at` of an array whose elements lie from `first` up to `end`.
template <class T> struct Global {
  T* base;
  long long first, end, at;
  T& operator[](long long i) const {
    if (at + i < first || at + i >= end) outside("global", at + i, first, end);
    if (!machine->has_waited) machine->access_early(base + at + i, sizeof(T), !is_const<T>);
    return base[at + i];
  }
  Global operator+(long long i) const { return {base, first, end, at + i}; }
  void* reach(int bytes, bool) const {
    (*this)[bytes / sizeof(T) - 1];
    require_alignment((unsigned long long)&(*this)[0], bytes);
    return (void*)(base + at);
  }
};

template <class T> struct Shared {
  int rank, start, length;
  long long at;
  struct Element {
    Shared pointer;
    operator T() const { return *(T*)pointer.reach(sizeof(T), false); }
    void operator=(T x) const { *(T*)pointer.reach(sizeof(T), true) = x; }
  };
  Element operator[](long long i) const { return {*this + i}; }
  Shared operator+(long long i) const { return {rank, start, length, at + i}; }
  void* reach(int bytes, bool writes) const {
    const int count = bytes / sizeof(T);
    if (at < 0 || at + count > length) outside("shared", at < 0 ? at : at + count - 1, 0, length);
    require_alignment(start + at * sizeof(T), count > 1 ? bytes : alignof(T));
    return machine->shared(rank, start + at * sizeof(T), sizeof(T), count, writes);
  }
};

template <class T, int N> Shared<T> fw_shared(int start) { return {machine->rank, start, N, 0}; }
template <class T> Shared<T> fw_remote(Shared<T> own, int rank) { return {rank, own.start, own.length, own.at}; }

template <class V, class Pointer> V fw_read(Pointer from) {
  V x;
  __builtin_memcpy(&x, from.reach(sizeof x, false), sizeof x);
  return x;
}
template <class V, class Pointer> void fw_write(Pointer to, V x) { __builtin_memcpy(to.reach(sizeof x, true), &x, sizeof x); }

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(cbrt) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(atan2) BINARY(hypot)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

// An array's argument takes four slots of 8 bytes, and any other argument takes one.
template <class T> T take_argument(const unsigned long long*& slots) {
  T x;
  __builtin_memcpy(&x, slots, sizeof x);
  slots += (sizeof x + 7) / 8;
  return x;
}

template <class... T> void call(void (*kernel)(T...), const unsigned long long* slots) {
  struct InOrder { InOrder(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
  InOrder{kernel, take_argument<T>(slots)...};
}
