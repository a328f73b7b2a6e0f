/* As much of HIP as Triton calls. Loads and launches go to Python. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <string.h>

uintptr_t (*on_load)(const void *image);
int (*on_launch)(uintptr_t function, unsigned programs, unsigned threads, uintptr_t stream, void **parameters);

static int succeed(void) { return hipSuccess; }
static const char *describe(int error) { return "refused by the stub"; }
static int load(uintptr_t *module, const void *image) { return (*module = on_load(image)) ? 0 : hipErrorInvalidImage; }
static int find(uintptr_t *function, uintptr_t module) { *function = module; return hipSuccess; }

static int attribute(int *value, hipFunction_attribute which) {
  *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

static int properties(hipDeviceProp_t *device) {
  *device = (hipDeviceProp_t){.sharedMemPerBlock = 65536, .warpSize = 64, .gcnArchName = "gfx942:sramecc+:xnack-"};
  return hipSuccess;
}

static int launch(uintptr_t function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                  unsigned threads_z, unsigned shared_bytes, uintptr_t stream, void **parameters) {
  return on_launch(function, x * y * z, threads_x * threads_y * threads_z, stream, parameters);
}

hipError_t hipDriverGetVersion(int *version) { *version = HIP_VERSION; return hipSuccess; }

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *function = !strcmp(name, "hipGetErrorString")       ? (void *)describe
              : !strcmp(name, "hipModuleLoadDataEx")   ? (void *)load
              : !strcmp(name, "hipModuleGetFunction")  ? (void *)find
              : !strcmp(name, "hipFuncGetAttribute")   ? (void *)attribute
              : !strcmp(name, "hipModuleLaunchKernel") ? (void *)launch
              : strstr(name, "hipGetDeviceProperties") ? (void *)properties
                                                       : (void *)succeed;
  return hipSuccess;
}
