// The host sets the height of the box, and the loop is copied for each width that it can choose.
// RUN: cute opt %s --arch sm_90a --passes narrow-mmas | FileCheck %s --check-prefix CHECK

// CHECK: "tile.tensor_map"(%{{.*}}, %arg2) {blocks = 1 : i64, box = "(64,24)"
// CHECK: scf.if
// CHECK: "tile.async_mma"{{.*}}columns = 24
// CHECK: } else {
// CHECK: "tile.async_mma"{{.*}}columns = 16
// CHECK: } else {
// CHECK: "tile.async_mma"{{.*}}columns = 8
// CHECK-NOT: "tile.async_mma"

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
!result = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(64,24):(24,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @product_0(%arg0: !matrix, %arg1: !result, %arg2: i32) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %cst = arith.constant 0.000000e+00 : f32
      %0 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(64,24)">
      %c0_i32 = arith.constant 0 : i32
      %c64_i32 = arith.constant 64 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %1 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %0) -> (!tile.value<"f32", "(64,24)">)  : i32 {
        %3 = arith.muli %arg3, %c64_i32 : i32
        %4 = "cute.make_coord"(%3) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=64})">
        %5 = "tile.load"(%arg0, %4) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,?{div=64})">) -> !tile.value<"f16", "(64,64)">
        %6 = "tile.load"(%arg0, %4, %arg2) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,?{div=64})">, i32) -> !tile.value<"f16", "(24,64)">
        %7 = "tile.transpose"(%6) {order = "(1,0)"} : (!tile.value<"f16", "(24,64)">) -> !tile.value<"f16", "(64,24)">
        %8 = "tile.gemm"(%5, %7, %arg4) {split = "()"} : (!tile.value<"f16", "(64,64)">, !tile.value<"f16", "(64,24)">, !tile.value<"f32", "(64,24)">) -> !tile.value<"f32", "(64,24)">
        scf.yield %8 : !tile.value<"f32", "(64,24)">
      } {tile.stages = 2 : i64}
      %2 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%arg1, %2, %1) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!result, !cute.coord<"(0,0)">, !tile.value<"f32", "(64,24)">) -> ()
      gpu.return
    }
  }
}
