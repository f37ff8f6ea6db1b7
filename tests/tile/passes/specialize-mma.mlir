// The loop that multiplies moves to a third role. The user's threads wait for its accumulator.
// RUN: cute opt %s --arch sm_100a --passes specialize-mma | FileCheck %s --check-prefix CHECK

// CHECK: [[ACC:%.+]] = "tile.alloc_fragment"(){{.*}}stages = 1
// CHECK: "tile.pipeline_acquire"{{.*}}engine = "tcgen05"
// CHECK: scf.for
// CHECK: "tile.async_mma"
// CHECK-NEXT: "tile.pipeline_release"{{.*}}engine = "tcgen05"
// CHECK: "tile.pipeline_commit"{{.*}}engine = "tcgen05"
// CHECK: {first_warp = 5 : i64, name = "mma"
// CHECK: {first_warp = 4 : i64, name = "load"
// CHECK-NOT: "tile.async_mma"
// CHECK: [[STAGE:%.+]] = "tile.pipeline_wait"
// CHECK: "tile.subview"([[ACC]], [[STAGE]])
// CHECK-NEXT: "tile.fragment_load"
// CHECK: "tile.pipeline_release"

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @gemm_0(%arg0: !matrix, %arg1: !matrix, %arg2: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %4 = "cute.iterator_of"(%arg2) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %cst = arith.constant 0.000000e+00 : f32
      %6 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(64,64)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %7 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %6) -> (!tile.value<"f32", "(64,64)">)  : i32 {
        %c64_i32 = arith.constant 64 : i32
        %12 = arith.muli %arg3, %c64_i32 : i32
        %13 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
        %14 = "cute.make_tensor"(%0, %13) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %15 = "cute.make_coord"(%12) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=64})">
        %16 = "tile.load"(%14, %15) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,?{div=64})">) -> !tile.value<"f16", "(64,64)">
        %17 = "cute.make_tensor"(%2, %13) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %18 = "tile.load"(%17, %15) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,?{div=64})">) -> !tile.value<"f16", "(64,64)">
        %19 = "tile.transpose"(%18) {order = "(1,0)"} : (!tile.value<"f16", "(64,64)">) -> !tile.value<"f16", "(64,64)">
        %20 = "tile.gemm"(%16, %19, %arg4) {split = "()"} : (!tile.value<"f16", "(64,64)">, !tile.value<"f16", "(64,64)">, !tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
        scf.yield %20 : !tile.value<"f32", "(64,64)">
      } {loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>, tile.stages = 3 : i64}
      %8 = "tile.pointwise"(%7) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f32", "(64,64)">) -> !tile.value<"f16", "(64,64)">
      %9 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %10 = "cute.make_tensor"(%4, %9) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %11 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%10, %11, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f16", "(64,64)">) -> ()
      gpu.return
    }
  }
}
