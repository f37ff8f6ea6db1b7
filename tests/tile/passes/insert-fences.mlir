// Threads read the stage, so they fence before TMA may refill it.
// RUN: cute opt %s --arch sm_90a --passes insert-fences | FileCheck %s --check-prefix CHECK

// CHECK: "tile.pipeline_wait"
// CHECK: "tile.pointwise"
// CHECK-NEXT: "tile.proxy_fence"
// CHECK-NEXT: "tile.pipeline_release"

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @summed_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %cst = arith.constant 0.000000e+00 : f32
      %4 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(32,32)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %5 = scf.for %arg2 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg3 = %4) -> (!tile.value<"f32", "(32,32)">)  : i32 {
        %c32_i32 = arith.constant 32 : i32
        %9 = arith.muli %arg2, %c32_i32 : i32
        %10 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
        %11 = "cute.make_tensor"(%0, %10) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %12 = "cute.make_coord"(%9) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=32},0)">
        %13 = "tile.load"(%11, %12) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=32},0)">) -> !tile.value<"f32", "(32,32)">
        %14 = "tile.pointwise"(%arg3, %13) {function = "add", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f32", "(32,32)">, !tile.value<"f32", "(32,32)">) -> !tile.value<"f32", "(32,32)">
        scf.yield %14 : !tile.value<"f32", "(32,32)">
      } {loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>, tile.stages = 2 : i64}
      %6 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %7 = "cute.make_tensor"(%2, %6) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %8 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%7, %8, %5) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f32", "(32,32)">) -> ()
      gpu.return
    }
  }
}
