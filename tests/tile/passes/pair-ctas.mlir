// Two blocks share B, so each loads half of it, and the first multiplies for both.
// RUN: cute opt %s --arch sm_100a --passes pair-ctas | FileCheck %s --check-prefix CHECK

// CHECK: "tile.alloc"{{.*}}"(128,64)"
// CHECK: "tile.alloc"{{.*}}"(64,64)"
// CHECK: "tile.make_pipeline"{{.*}}cta_group = 2 : i64, releases = 1
// CHECK: "tile.make_pipeline"{{.*}}cta_group = 2 : i64, releases = 16
// CHECK: "tile.async_mma"{{.*}}cta_group = 2
// CHECK: first_block_only = true
// CHECK-NOT: multicast
// CHECK: "tile.async_copy"{{.*}}halved_axis = 0

!matrix = !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @big_0(%arg0: !matrix, %arg1: !matrix, %arg2: !matrix) kernel attributes {cute.block = array<i32: 256, 1, 1>, cute.cluster = array<i32: 2, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.grid_axes = 1 : i64, tile.multiprocessors = 2 : i64, tile.pure, tile.swizzle = 0 : i64} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %4 = "cute.iterator_of"(%arg2) : (!matrix) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %cst = arith.constant 0.000000e+00 : f32
      %6 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(128,128)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %7 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %6) -> (!tile.value<"f32", "(128,128)">)  : i32 {
        %16 = "isa.special_register"() {register = "ctaid.x"} : () -> i32
        %17 = "isa.special_register"() {register = "ctaid.y"} : () -> i32
        %18 = "isa.special_register"() {register = "ctaid.z"} : () -> i32
        %c128_i32_0 = arith.constant 128 : i32
        %19 = arith.muli %16, %c128_i32_0 : i32
        %c64_i32 = arith.constant 64 : i32
        %20 = arith.muli %arg3, %c64_i32 : i32
        %21 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
        %22 = "cute.make_tensor"(%0, %21) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %23 = "cute.make_coord"(%19, %20) {operandSegmentSizes = array<i32: 2, 0>} : (i32, i32) -> !cute.coord<"(?{div=128},?{div=64})">
        %24 = "tile.load"(%22, %23) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=128},?{div=64})">) -> !tile.value<"f16", "(128,64)">
        %25 = "cute.make_tensor"(%2, %21) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %26 = "cute.make_coord"(%20) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=64})">
        %27 = "tile.load"(%25, %26) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,?{div=64})">) -> !tile.value<"f16", "(128,64)">
        %28 = "tile.transpose"(%27) {order = "(1,0)"} : (!tile.value<"f16", "(128,64)">) -> !tile.value<"f16", "(64,128)">
        %29 = "tile.gemm"(%24, %28, %arg4) {split = "()"} : (!tile.value<"f16", "(128,64)">, !tile.value<"f16", "(64,128)">, !tile.value<"f32", "(128,128)">) -> !tile.value<"f32", "(128,128)">
        scf.yield %29 : !tile.value<"f32", "(128,128)">
      } {loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>, tile.stages = 3 : i64}
      %8 = "tile.pointwise"(%7) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f32", "(128,128)">) -> !tile.value<"f16", "(128,128)">
      %9 = "isa.special_register"() {register = "ctaid.x"} : () -> i32
      %10 = "isa.special_register"() {register = "ctaid.y"} : () -> i32
      %11 = "isa.special_register"() {register = "ctaid.z"} : () -> i32
      %c128_i32 = arith.constant 128 : i32
      %12 = arith.muli %9, %c128_i32 : i32
      %13 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %14 = "cute.make_tensor"(%4, %13) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %15 = "cute.make_coord"(%12) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=128},0)">
      "tile.store"(%14, %15, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(?{div=128},0)">, !tile.value<"f16", "(128,128)">) -> ()
      gpu.return
    }
  }
}
