/* A driver for CUDA VERSION with two GPUs of architecture ARCH, which have room for clusters of
   CLUSTER blocks. It refuses the launches that a real one would, and computes nothing. */
#include <stdlib.h>
#include <string.h>

enum { INVALID_HANDLE = 400, INVALID_CLUSTER_SIZE = 912 };
typedef struct { long context; int cluster; } Kernel;
static __thread long current;
static long handles = 16, pooled, captured_stream, captures;

#define SUCCEEDS(name) int name(void) { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }
#define NEW_HANDLE __atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED)

SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemsetD8Async) SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuMemcpyDtoHAsync_v2)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleUnload)
GIVES(cuDriverGetVersion, int, VERSION) GIVES(cuDeviceGetCount, int, 2)
GIVES(cuDeviceTotalMem_v2, size_t, 1L << 34) GIVES(cuCtxGetCurrent, long, current)
GIVES(cuStreamCreate, long, NEW_HANDLE) GIVES(cuEventCreate, long, NEW_HANDLE)
GIVES(cuMemPoolCreate, long, NEW_HANDLE)
GIVES(cuMemAlloc_v2, long, NEW_HANDLE)

int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return 0; }
int cuCtxSetCurrent(long context) { current = context; return 0; }
int cuStreamGetId(long stream, long *id) { *id = stream; return 0; }

/* The free memory falls by one with each allocation from a pool. */
int cuMemAllocFromPoolAsync(long *address) { ++pooled; *address = NEW_HANDLE; return 0; }
int cuMemFreeAsync(void) { --pooled; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *total = 1000; *free = 1000 - pooled; return 0; }

int cuStreamBeginCapture_v2(long stream) { captured_stream = stream; ++captures; return 0; }
int cuStreamEndCapture(long stream, long *graph) { *graph = captured_stream = 0; return 0; }
int cuStreamIsCapturing(long stream, int *status) { *status = stream && stream == captured_stream; return 0; }
int cuStreamGetCaptureInfo_v2(long stream, int *status, long *id) { *id = captures; return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case 16: *value = 132; break;        /* multiprocessors */
    case 39: *value = 2048; break;       /* threads for each */
    case 75: *value = ARCH / 10; break;
    case 76: *value = ARCH % 10; break;
    case 97: *value = 227 * 1024; break; /* shared memory */
    default: *value = 1;
    }
    return 0;
}

int cuModuleLoadData(Kernel **module, const char *source) {
    const char *dims = strstr(source, "__cluster_dims__(");
    *module = malloc(sizeof(Kernel));
    **module = (Kernel){current, dims ? atoi(strchr(dims, '(') + 1) : 0};
    return 0;
}

int cuModuleGetFunction(Kernel **function, Kernel *module) { *function = module; return 0; }

int cuFuncGetAttribute(int *value, int attribute, Kernel *function) {
    *value = attribute == 11 ? function->cluster : 0;
    return 0;
}

int cuOccupancyMaxActiveClusters(int *count, Kernel *function) {
    *count = function->cluster <= CLUSTER;
    return 0;
}

int cuLaunchKernelEx(void *config, Kernel *function) {
    if (function->context != current) return INVALID_HANDLE;
    return function->cluster > CLUSTER ? INVALID_CLUSTER_SIZE : 0;
}
