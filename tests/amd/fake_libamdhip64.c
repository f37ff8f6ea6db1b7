/* A HIP library that prints its calls. It has two GPUs, of the compute capability in FAKE_GFX. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int current, last_error;
static float milliseconds; /* A launch takes a microsecond for each block. */

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

const char *hipGetErrorString(int status) { return "made-up failure"; }
int hipGetDeviceCount(int *count) { return *count = 2, 0; }
int hipGetDevice(int *device) { return *device = current, 0; }
int hipSetDevice(int device) { return device < 2 ? (current = device, 0) : (last_error = 101); }
int hipDeviceGetName(char *name, int size, int device) { return strcpy(name, "Fake"), 0; }

int hipGetLastError(void) {
  int error = last_error;
  return last_error = 0, error;
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
  int capability = setting("FAKE_GFX", 94);
  return *value = attribute == 23 ? capability / 10 : attribute == 61 ? capability % 10 : 304, 0;
}

int hipModuleLoadData(long *module, const char *image) {
  printf("load on GPU %d\n", current), fflush(stdout);
  return *module = 100 + current, memcmp(image, "\177ELF\2\1\1\100", 8) ? 200 : 0;
}

int hipModuleGetFunction(long *function, long module, const char *name) {
  return *function = module, 0;
}

/* The kernels of the tests take a float first. */
int hipModuleLaunchKernel(long function, int x, int y, int z, int threads, int threads_y,
                          int threads_z, int shared_bytes, long stream, float **parameters) {
  if (function != 100 + current) return last_error = 400; /* It is another device's. */
  if (setting("FAKE_STATUS", 0)) return last_error = setting("FAKE_STATUS", 0);
  milliseconds += x / 1000.0;
  printf("GPU %d: %d x %d, %d bytes, stream %ld, value %g\n", current, x, threads, shared_bytes,
         stream, *parameters[0]);
  return fflush(stdout);
}

int hipModuleLaunchCooperativeKernel(long function, int x) {
  return printf("%d cooperative blocks\n", x), fflush(stdout);
}

int hipDeviceSynchronize(void) { return 0; }
int hipStreamIsCapturing(long stream, int *status) { return *status = 0; }
int hipMalloc(void **address, size_t size) { return *address = aligned_alloc(256, size), 0; }
int hipFree(void *address) { return free(address), 0; }
int hipMemcpyAsync(void *to, void *from, size_t size, int kind) { return memmove(to, from, size), kind != 4; }
int hipMemsetAsync(void *to, int value, size_t size) { return memset(to, value, size), 0; }

int hipEventCreate(float **event) { return *event = malloc(sizeof(float)), 0; }
int hipEventDestroy(float *event) { return free(event), 0; }
int hipEventRecord(float *event) { return *event = milliseconds, 0; }
int hipEventSynchronize(float *event) { return 0; }
int hipEventElapsedTime(float *time, float *start, float *end) { return *time = *end - *start, 0; }
