/* Runs the exported GEMM and checks every element. It needs neither Python nor TVM-FFI. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemm.h"

enum { M = 300, N = 264, K = 136 };

/* The bits of float16s. */
static _Alignas(16) uint16_t a[M][K], b[K][N], c[M][N];

static void check(int status) {
  if (status != 0) {
    fprintf(stderr, "%s\n", gemm_last_error());
    exit(1);
  }
}

#ifdef ON_GPU
#include <cuda_runtime_api.h>

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(1);
  }
}

static void *upload(const void *matrix, size_t bytes, cudaStream_t stream) {
  void *copy;
  check_cuda(cudaMalloc(&copy, bytes));
  check_cuda(cudaMemcpyAsync(copy, matrix, bytes, cudaMemcpyHostToDevice, stream));
  return copy;
}

static void multiply(void) {
  cudaStream_t stream;
  int multiprocessors;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  void *gpu_a = upload(a, sizeof a, stream), *gpu_b = upload(b, sizeof b, stream);
  void *gpu_c = upload(c, sizeof c, stream);
  check(gemm_launch(gpu_a, M, K, K, gpu_b, K, N, N, gpu_c, M, N, N, multiprocessors, stream));
  check_cuda(cudaMemcpyAsync(c, gpu_c, sizeof c, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
}
#else
static void multiply(void) { check(gemm_launch(a, M, K, K, b, K, N, N, c, M, N, N, 4)); }
#endif

/* It need only be right for zero and for normal numbers. */
static float from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31;
  float size = exponent ? ldexpf(1024 + (bits & 1023), exponent - 25) : 0;
  return bits >> 15 ? -size : size;
}

int main(void) {
  const uint16_t choices[] = {0xBC00, 0, 0x3C00, 0x4000}; /* -1, 0, 1 and 2: sums are exact. */
  for (int k = 0; k < K; k++) {
    for (int m = 0; m < M; m++) a[m][k] = choices[rand() % 4];
    for (int n = 0; n < N; n++) b[k][n] = choices[rand() % 4];
  }
  multiply();
  for (int m = 0; m < M; m++) {
    for (int n = 0; n < N; n++) {
      float sum = 0;
      for (int k = 0; k < K; k++) sum += from_half(a[m][k]) * from_half(b[k][n]);
      if (from_half(c[m][n]) != sum) {
        fprintf(stderr, "c[%d][%d] is %g, not %g\n", m, n, from_half(c[m][n]), sum);
        return 1;
      }
    }
  }
  printf("all %d x %d elements are right\n", M, N);
  return 0;
}
