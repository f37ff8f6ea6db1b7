// Four warps share the axis, so the reduction is split into one within warps and one across.
// RUN: cute opt %s --arch sm_90a --passes infer-layouts | FileCheck %s --check-prefix CHECK

// CHECK: [[PARTIAL:%.+]] = "tile.reduce"{{.*}} -> !tile.registers<"f32", "(4,128)"
// CHECK-NEXT: "tile.reduce"([[PARTIAL]]){{.*}} -> !tile.registers<"f32", "(1,128)"

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @total_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %4 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %5 = "cute.make_tensor"(%0, %4) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %6 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %7 = "tile.load"(%5, %6) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f32", "(32,128)">
      %8 = "tile.reduce"(%7) {axis = 0 : i64, function = "add"} : (!tile.value<"f32", "(32,128)">) -> !tile.value<"f32", "(1,128)">
      %9 = "tile.broadcast"(%8) : (!tile.value<"f32", "(1,128)">) -> !tile.value<"f32", "(32,128)">
      %10 = "tile.pointwise"(%7, %9) {function = "sub", operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile.value<"f32", "(32,128)">, !tile.value<"f32", "(32,128)">) -> !tile.value<"f32", "(32,128)">
      %11 = "cute.make_tensor"(%2, %4) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%11, %6, %10) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f32", "(32,128)">) -> ()
      gpu.return
    }
  }
}
