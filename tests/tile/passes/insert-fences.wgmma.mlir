// Threads write the operands of a wgmma: B from registers, and A by cp.async.
// RUN: cute opt %s --arch sm_90a --passes insert-fences | FileCheck %s --check-prefix CHECK

// CHECK: "tile.buffer_store"
// CHECK-NEXT: "tile.proxy_fence"
// CHECK: "tile.async_wait"() {pending = 0 : i64, queue = "copy"}
// CHECK-NEXT: "tile.proxy_fence"
// CHECK: "tile.async_mma"
// CHECK: "tile.staged_store"
// CHECK-NEXT: "tile.store_wait"

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @one_0(%arg0: !matrix, %arg1: !matrix, %arg2: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %4 = "cute.iterator_of"(%arg2) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %6 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %7 = "cute.make_tensor"(%0, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %8 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %9 = "tile.load"(%7, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f16", "(64,64)">
      %10 = "cute.make_tensor"(%2, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %11 = "tile.load"(%10, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f16", "(64,64)">
      %cst = arith.constant 2.000000e+00 : f16
      %12 = "tile.full"(%cst) : (f16) -> !tile.value<"f16", "(64,64)">
      %13 = "tile.pointwise"(%11, %12) {function = "mul", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f16", "(64,64)">, !tile.value<"f16", "(64,64)">) -> !tile.value<"f16", "(64,64)">
      %cst_0 = arith.constant 0.000000e+00 : f32
      %14 = "tile.full"(%cst_0) : (f32) -> !tile.value<"f32", "(64,64)">
      %15 = "tile.gemm"(%9, %13, %14) {split = "()"} : (!tile.value<"f16", "(64,64)">, !tile.value<"f16", "(64,64)">, !tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
      %16 = "tile.pointwise"(%15) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f32", "(64,64)">) -> !tile.value<"f16", "(64,64)">
      %17 = "cute.make_tensor"(%4, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%17, %8, %16) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f16", "(64,64)">) -> ()
      gpu.return
    }
  }
}
