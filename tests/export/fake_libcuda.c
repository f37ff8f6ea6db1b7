/* A driver that prints its launches. GPU n is of the generation in the variable FAKE_GPUn. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int current = -1;

static int generation(int device) {
  const char *given = getenv(device ? "FAKE_GPU1" : "FAKE_GPU0");
  return given ? atoi(given) : 0;
}

int cuInit(int flags) { return generation(0) ? 0 : 100; }
int cuGetErrorString(int status, const char **text) { return *text = "no device", 0; }
int cuDriverGetVersion(int *version) { return *version = 13010, 0; }
int cuDeviceGetCount(int *count) { return *count = 1 + !!generation(1), 0; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Fake"), 0; }
int cuCtxGetDevice(int *device) { return current < 0 ? 201 : (*device = current, 0); }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device, 0; }
int cuCtxPushCurrent_v2(long context) { return current = context, 0; }
int cuCtxPopCurrent_v2(long *context) { return current = -1, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? generation(device) / 10 : attribute == 76 ? generation(device) % 10 : 1;
  return 0;
}

int cuLibraryLoadData(const void **library, const void *image) { return *library = image, 0; }
int cuLibraryGetKernel(const void **kernel, const void *library) { return *kernel = library, 0; }
int cuKernelSetAttribute(void) { return 0; }

int cuLaunchKernel(const unsigned char *cubin, int x, int y, int z, int threads, int threads_y,
                   int threads_z, int shared_bytes, long stream) {
  int target = cubin[49]; /* It is in the flags of the ELF header. */
  printf("sm_%d on GPU %d, %d blocks, stream %ld\n", target, current, x, stream);
  return fflush(stdout);
}
