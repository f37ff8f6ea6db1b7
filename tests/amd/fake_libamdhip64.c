/* A HIP library that prints its calls. It has two GPUs, of the compute capability in FAKE_GFX. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int current, last_error;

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
  printf("GPU %d: %d x %d, %d bytes, stream %ld, value %g\n", current, x, threads, shared_bytes,
         stream, *parameters[0]);
  return fflush(stdout);
}

int hipModuleLaunchCooperativeKernel(long function, int x) {
  return printf("%d cooperative blocks\n", x), fflush(stdout);
}
