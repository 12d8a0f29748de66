// A stand-in for libcuda.so.1, of the version VERSION, with one H100. It runs nothing, and its memory is the host's.
// Like a real driver, it has no entry point of a later version than its own.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void* context;
static int succeed() { return 0; }

extern "C" {
size_t last_waiting_stream;
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 75 ? 9 : which == 16 ? 132 : which == 97 ? 232448 : 0, 0; }
int cuDevicePrimaryCtxRetain(void** made, int) { return *made = &context, 0; }
int cuCtxPushCurrent(void* pushed) { return context = pushed, 0; }
int cuCtxGetCurrent(void** current) { return *current = context, 0; }
int cuMemAlloc(void** address, size_t size) { return *address = aligned_alloc(256, (size + 255) / 256 * 256), 0; }
int cuMemAllocAsync(void** address, size_t size, void*) { return cuMemAlloc(address, size); }
int cuMemcpy(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuEventElapsedTime(float* milliseconds, void*, void*) { return *milliseconds = 0.25, 0; }
int cuStreamIsCapturing(void*, int* status) { return *status = 0, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuStreamWaitEvent(size_t stream, void*, unsigned) { return last_waiting_stream = stream, 0; }
int cuGraphGetNodes(void*, void** nodes, size_t* count) { return *count = 1, 0; }
int cuPointerGetAttributes(unsigned count, int* which, void** values, void*) {
  for (unsigned at = 0; at < count; ++at) *(int*)values[at] = which[at] == 2 ? 2 : 0;
  return 0;
}
// CUDA 13 brought version 8 of the ELF ABI to this GPU. 200 is CUDA_ERROR_INVALID_IMAGE.
int cuModuleLoadData(void**, const char* image) { return VERSION < 13000 && image[8] > 7 ? 200 : 0; }
int cuLaunchKernelEx() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
int cuMemsetD32Async() { return 0; }

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long, int*) {
  if (version > VERSION) return *function = nullptr, 1;
  void* own = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function = own ? own : (void*)succeed, 0;
}
}
