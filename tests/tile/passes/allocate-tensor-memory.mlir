// The accumulator, P and the scores are live together, and need 160 columns. That rounds up to 256.
// RUN: cute opt %s --arch sm_100a --passes allocate-tensor-memory | FileCheck %s --check-prefix CHECK

// CHECK: "tile.alloc_tensor_memory"{{.*}}columns = 256
// CHECK: "tile.alloc_fragment"{{.*}}column = 0
// CHECK: "tile.alloc_fragment"{{.*}}column = 64
// CHECK-COUNT-2: "tile.alloc_fragment"{{.*}}column = 96
// CHECK: "tile.free_tensor_memory"

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @chain_0(%arg0: !matrix, %arg1: !matrix, %arg2: !matrix) kernel attributes {cute.block = array<i32: 256, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %4 = "cute.iterator_of"(%arg2) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %6 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %7 = "cute.make_tensor"(%0, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %8 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %9 = "tile.load"(%7, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f16", "(128,64)">
      %cst = arith.constant 0.000000e+00 : f32
      %10 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(128,64)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %11 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %10) -> (!tile.value<"f32", "(128,64)">)  : i32 {
        %c64_i32 = arith.constant 64 : i32
        %14 = arith.muli %arg3, %c64_i32 : i32
        %15 = "cute.make_tensor"(%2, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %16 = "cute.make_coord"(%14) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=64},0)">
        %17 = "tile.load"(%15, %16) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=64},0)">) -> !tile.value<"f16", "(64,64)">
        %18 = "tile.transpose"(%17) {order = "(1,0)"} : (!tile.value<"f16", "(64,64)">) -> !tile.value<"f16", "(64,64)">
        %19 = "tile.gemm"(%9, %18, %10) {split = "()"} : (!tile.value<"f16", "(128,64)">, !tile.value<"f16", "(64,64)">, !tile.value<"f32", "(128,64)">) -> !tile.value<"f32", "(128,64)">
        %cst_0 = arith.constant 5.000000e-01 : f32
        %20 = "tile.full"(%cst_0) : (f32) -> !tile.value<"f32", "(128,64)">
        %21 = "tile.pointwise"(%19, %20) {function = "mul", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f32", "(128,64)">, !tile.value<"f32", "(128,64)">) -> !tile.value<"f32", "(128,64)">
        %22 = "tile.pointwise"(%21) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f32", "(128,64)">) -> !tile.value<"f16", "(128,64)">
        %23 = "cute.make_coord"(%14) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=64},64)">
        %24 = "tile.load"(%15, %23) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=64},64)">) -> !tile.value<"f16", "(64,64)">
        %25 = "tile.gemm"(%22, %24, %arg4) {split = "()"} : (!tile.value<"f16", "(128,64)">, !tile.value<"f16", "(64,64)">, !tile.value<"f32", "(128,64)">) -> !tile.value<"f32", "(128,64)">
        scf.yield %25 : !tile.value<"f32", "(128,64)">
      } {loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>, tile.alternate = 1 : i64, tile.overlap = 1 : i64, tile.stages = 2 : i64}
      %12 = "tile.pointwise"(%11) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f32", "(128,64)">) -> !tile.value<"f16", "(128,64)">
      %13 = "cute.make_tensor"(%4, %6) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%13, %8, %12) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f16", "(128,64)">) -> ()
      gpu.return
    }
  }
}
