// Scale factors get a pipeline of their own, which specialize-mma then gives to a fourth role.
// RUN: cute opt %s --arch sm_100a --passes separate-scales | FileCheck %s --check-prefix CHECK
// RUN: cute opt %s --arch sm_100a --passes specialize-mma | FileCheck %s --check-prefix ROLES

// CHECK-COUNT-2: "tile.async_copy"{{.*}}engine = "tma"{{.*}}pipeline = 0
// CHECK-COUNT-2: "tile.async_copy"{{.*}}engine = "producer cp.async"{{.*}}pipeline = 4

// ROLES-COUNT-2: "tile.store_scales"
// ROLES-NEXT: "tile.proxy_fence"
// ROLES-NEXT: "tile.pipeline_commit"
// ROLES: {first_warp = 6 : i64, name = "mma.scales"
// ROLES-COUNT-2: "tile.copy_scales"
// ROLES-NEXT: "tile.pipeline_release"{{.*}}engine = "tcgen05"
// ROLES: "tile.async_mma"
// ROLES: {first_warp = 5 : i64, name = "mma"

!result = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(128,128):(128,1)">>
!scales = !cute.tensor<!cute.ptr<"e8m0", "gmem", 16 : i64, "">, !cute.layout<"(256,16):(16,1)">>
!matrix = !cute.tensor<!cute.ptr<"e4m3", "gmem", 16 : i64, "">, !cute.layout<"(256,512):(512,1)">>
#loop_unroll = #llvm.loop_unroll<disable = true>
#loop_annotation = #llvm.loop_annotation<unroll = #loop_unroll>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @gemm_0(%arg0: !matrix, %arg1: !scales, %arg2: !result) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"e4m3", "gmem", 16 : i64, "">
      %1 = "cute.layout_of"(%arg0) : (!matrix) -> !cute.layout<"(256,512):(512,1)">
      %2 = "cute.iterator_of"(%arg1) : (!scales) -> !cute.ptr<"e8m0", "gmem", 16 : i64, "">
      %3 = "cute.layout_of"(%arg1) : (!scales) -> !cute.layout<"(256,16):(16,1)">
      %4 = "cute.iterator_of"(%arg2) : (!result) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %5 = "cute.layout_of"(%arg2) : (!result) -> !cute.layout<"(128,128):(128,1)">
      %cst = arith.constant 0.000000e+00 : f32
      %6 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(128,128)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %7 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %6) -> (!tile.value<"f32", "(128,128)">)  : i32 {
        %c128_i32 = arith.constant 128 : i32
        %11 = arith.muli %arg3, %c128_i32 : i32
        %12 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,512):(512,1)">
        %13 = "cute.make_tensor"(%0, %12) : (!cute.ptr<"e4m3", "gmem", 16 : i64, "">, !cute.layout<"(256,512):(512,1)">) -> !matrix
        %14 = "cute.make_coord"(%11) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=128})">
        %15 = "tile.load"(%13, %14) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,?{div=128})">) -> !tile.value<"e4m3", "(128,128)">
        %16 = "cute.make_coord"(%11) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(128,?{div=128})">
        %17 = "tile.load"(%13, %16) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(128,?{div=128})">) -> !tile.value<"e4m3", "(128,128)">
        %18 = arith.muli %arg3, %c4_i32 : i32
        %19 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,16):(16,1)">
        %20 = "cute.make_tensor"(%2, %19) : (!cute.ptr<"e8m0", "gmem", 16 : i64, "">, !cute.layout<"(256,16):(16,1)">) -> !scales
        %21 = "cute.make_coord"(%18) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=4})">
        %22 = "tile.load"(%20, %21) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!scales, !cute.coord<"(0,?{div=4})">) -> !tile.value<"e8m0", "(128,4)">
        %23 = "cute.make_coord"(%18) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(128,?{div=4})">
        %24 = "tile.load"(%20, %23) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!scales, !cute.coord<"(128,?{div=4})">) -> !tile.value<"e8m0", "(128,4)">
        %25 = "tile.transpose"(%17) {order = "(1,0)"} : (!tile.value<"e4m3", "(128,128)">) -> !tile.value<"e4m3", "(128,128)">
        %26 = "tile.transpose"(%24) {order = "(1,0)"} : (!tile.value<"e8m0", "(128,4)">) -> !tile.value<"e8m0", "(4,128)">
        %27 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "()">
        %28 = "tile.transpose"(%26) {order = "(1,0)"} : (!tile.value<"e8m0", "(4,128)">) -> !tile.value<"e8m0", "(128,4)">
        %29 = "tile.mma"(%15, %25, %arg4, %22, %28) {atom = "tcgen05_tile a=e4m3 b=e4m3 c=f32 m=128 n=128 k=32 warpgroups=1 scale=e8m0 scale_block=32", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0>, split = "(1,1)"} : (!tile.value<"e4m3", "(128,128)">, !tile.value<"e4m3", "(128,128)">, !tile.value<"f32", "(128,128)">, !tile.value<"e8m0", "(128,4)">, !tile.value<"e8m0", "(128,4)">) -> !tile.value<"f32", "(128,128)">
        scf.yield %29 : !tile.value<"f32", "(128,128)">
      } {loop_annotation = #loop_annotation, tile.stages = 3 : i64}
      %8 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(128,128):(128,1)">
      %9 = "cute.make_tensor"(%4, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(128,128):(128,1)">) -> !result
      %10 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%9, %10, %7) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!result, !cute.coord<"(0,0)">, !tile.value<"f32", "(128,128)">) -> ()
      gpu.return
    }
  }
}
