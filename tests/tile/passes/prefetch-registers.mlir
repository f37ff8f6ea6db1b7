// A column of f16, too narrow for cp.async, is loaded before the loop, and then after each MMA.
// RUN: cute opt %s --arch sm_90a --passes prefetch-registers | FileCheck %s --check-prefix CHECK

// CHECK: [[FIRST:%.+]] = scf.if
// CHECK: "tile.load"
// CHECK: scf.for {{.*}} = [[FIRST]])
// CHECK-NOT: "tile.load"
// CHECK: "tile.mma"
// CHECK: [[NEXT:%.+]] = "tile.load"
// CHECK: scf.yield {{.*}}, [[NEXT]]

module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @scaled_0(%arg0: !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>, %arg1: !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>, %arg2: !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %1 = "cute.layout_of"(%arg0) : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.layout<"(256,256):(256,1)">
      %2 = "cute.iterator_of"(%arg1) : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.ptr<"f16", "gmem", 16 : i64, "">
      %3 = "cute.layout_of"(%arg1) : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.layout<"(256,256):(256,1)">
      %4 = "cute.iterator_of"(%arg2) : (!cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %5 = "cute.layout_of"(%arg2) : (!cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>) -> !cute.layout<"(256,256):(256,1)">
      %cst = arith.constant 0.000000e+00 : f32
      %6 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(64,64)">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      %7 = scf.for %arg3 = %c0_i32 to %c4_i32 step %c1_i32 iter_args(%arg4 = %6) -> (!tile.value<"f32", "(64,64)">)  : i32 {
        %c64_i32 = arith.constant 64 : i32
        %11 = arith.muli %arg3, %c64_i32 : i32
        %12 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
        %13 = "cute.make_tensor"(%0, %12) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
        %14 = "cute.make_coord"(%11) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=64})">
        %15 = "tile.load"(%13, %14) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>, !cute.coord<"(0,?{div=64})">) -> !tile.value<"f16", "(64,64)">
        %16 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "()">
        %17 = "tile.gemm"(%15, %15, %6) {split = "()"} : (!tile.value<"f16", "(64,64)">, !tile.value<"f16", "(64,64)">, !tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
        %18 = "cute.make_tensor"(%2, %12) : (!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
        %19 = "cute.make_coord"(%arg3) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?)">
        %20 = "tile.load"(%18, %19) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!cute.tensor<!cute.ptr<"f16", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>, !cute.coord<"(0,?)">) -> !tile.value<"f16", "(64,1)">
        %21 = "tile.pointwise"(%20) {function = "convert", operandSegmentSizes = array<i32: 1, 0, 0>} : (!tile.value<"f16", "(64,1)">) -> !tile.value<"f32", "(64,1)">
        %22 = "tile.broadcast"(%21) : (!tile.value<"f32", "(64,1)">) -> !tile.value<"f32", "(64,64)">
        %23 = "tile.pointwise"(%17, %22, %arg4) {function = "fma", operandSegmentSizes = array<i32: 1, 1, 1>} : (!tile.value<"f32", "(64,64)">, !tile.value<"f32", "(64,64)">, !tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
        scf.yield %23 : !tile.value<"f32", "(64,64)">
      } {tile.stages = 2 : i64}
      %8 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %9 = "cute.make_tensor"(%4, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
      %10 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%9, %10, %7) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>, !cute.coord<"(0,0)">, !tile.value<"f32", "(64,64)">) -> ()
      gpu.return
    }
  }
}
