// No MFMA accumulates in f16.
// RUN: cute opt %s --arch gfx942 --passes widen-accumulators | FileCheck %s

// CHECK: [[WIDE:%.+]] = "tile.pointwise"{{.*}}-> !tile.value<"f32"
// CHECK-NEXT: [[SUM:%.+]] = "tile.gemm"({{.*}}[[WIDE]])
// CHECK-NEXT: "tile.pointwise"([[SUM]]){{.*}}-> !tile.value<"f16"

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(64,64):(64,1)">>
!half = !tile.value<"f16", "(64,64)">
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @gemm_0(%arg0: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %1 = "tile.load"(%arg0, %0) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !half
      %2 = "tile.gemm"(%1, %1, %1) {split = "()"} : (!half, !half, !half) -> !half
      "tile.store"(%arg0, %0, %2) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !half) -> ()
      gpu.return
    }
  }
}
