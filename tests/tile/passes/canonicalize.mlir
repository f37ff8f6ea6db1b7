// The unused load goes, the read of the shared tile becomes a view, and the block makes the
// scalar store once.
// RUN: cute opt %s --arch sm_90a --passes canonicalize | FileCheck %s --check-prefix CHECK

// CHECK: [[HELD:%.+]] = "tile.alloc_shared"
// CHECK: "tile.load"
// CHECK: "tile.store"([[HELD]],
// CHECK-NOT: "tile.load"
// CHECK-NOT: function = "mul"
// CHECK: "tile.slice"([[HELD]])
// CHECK: "tile.store"
// CHECK-NOT: "cute.store"
// CHECK: "tile.store_scalar"

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @canon_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %4 = "tile.alloc_shared"() : () -> !tile.shared<"f32", "(32,32)">
      %5 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %6 = "cute.make_tensor"(%0, %5) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %7 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %8 = "tile.load"(%6, %7) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f32", "(32,32)">
      %cst = arith.constant 1.000000e+00 : f32
      %9 = "tile.full"(%cst) : (f32) -> !tile.value<"f32", "(32,32)">
      %10 = "tile.pointwise"(%8, %9) {function = "add", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f32", "(32,32)">, !tile.value<"f32", "(32,32)">) -> !tile.value<"f32", "(32,32)">
      "tile.store"(%4, %7, %10) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!tile.shared<"f32", "(32,32)">, !cute.coord<"(0,0)">, !tile.value<"f32", "(32,32)">) -> ()
      %11 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(32,0)">
      %12 = "tile.load"(%6, %11) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(32,0)">) -> !tile.value<"f32", "(32,32)">
      %cst_0 = arith.constant 2.000000e+00 : f32
      %13 = "tile.full"(%cst_0) : (f32) -> !tile.value<"f32", "(32,32)">
      %14 = "tile.pointwise"(%12, %13) {function = "mul", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f32", "(32,32)">, !tile.value<"f32", "(32,32)">) -> !tile.value<"f32", "(32,32)">
      %15 = "tile.load"(%4, %7) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!tile.shared<"f32", "(32,32)">, !cute.coord<"(0,0)">) -> !tile.value<"f32", "(32,32)">
      %16 = "cute.make_tensor"(%2, %5) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%16, %7, %15) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f32", "(32,32)">) -> ()
      %c10240_i32 = arith.constant 10240 : i32
      %17 = "cute.offset"(%2, %c10240_i32) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, i32) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %cst_1 = arith.constant 7.000000e+00 : f32
      "cute.store"(%17, %cst_1) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, f32) -> ()
      gpu.return
    }
  }
}
