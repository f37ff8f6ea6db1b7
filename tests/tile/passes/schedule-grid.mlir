// A persistent kernel loops over the grid, and finds its block index from the loop.
// RUN: cute opt %s --arch sm_90a --passes schedule-grid | FileCheck %s --check-prefix CHECK

// CHECK: [[RANGE:%.+]]:3 = "tile.grid_range"
// CHECK-NEXT: scf.for [[NUMBER:%.+]] = [[RANGE]]#0 to [[RANGE]]#1 step [[RANGE]]#2
// CHECK-NEXT: "tile.grid_register"([[NUMBER]]) {register = "ctaid.x"}
// CHECK-NOT: "isa.special_register"
// CHECK: "tile.store"
// CHECK: tile.over_grid

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @copy_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.grid_axes = 1 : i64, tile.multiprocessors = 2 : i64, tile.pure, tile.swizzle = 0 : i64} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %4 = "isa.special_register"() {register = "ctaid.x"} : () -> i32
      %5 = "isa.special_register"() {register = "ctaid.y"} : () -> i32
      %6 = "isa.special_register"() {register = "ctaid.z"} : () -> i32
      %c32_i32 = arith.constant 32 : i32
      %7 = arith.muli %4, %c32_i32 : i32
      %8 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %9 = "cute.make_tensor"(%0, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %10 = "cute.make_coord"(%7) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=32},0)">
      %11 = "tile.load"(%9, %10) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=32},0)">) -> !tile.value<"f32", "(32,32)">
      %12 = "cute.make_tensor"(%2, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%12, %10, %11) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(?{div=32},0)">, !tile.value<"f32", "(32,32)">) -> ()
      gpu.return
    }
  }
}
