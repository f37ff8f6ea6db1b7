// Two buffers that are never live together share their bytes.
// RUN: cute opt %s --arch sm_90a --passes allocate-memory | FileCheck %s --check-prefix CHECK

// CHECK: tile.shared_bytes = 16384
// CHECK-COUNT-2: "tile.alloc"() {offset = 0 : i64

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @twice_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %4 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %5 = "cute.make_tensor"(%0, %4) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %6 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %7 = "tile.load"(%5, %6) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !tile.value<"f32", "(64,64)">
      %8 = "tile.transpose"(%7) {order = "(1,0)"} : (!tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
      %9 = "cute.make_tensor"(%2, %4) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%9, %6, %8) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !tile.value<"f32", "(64,64)">) -> ()
      %10 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(64,0)">
      %11 = "tile.load"(%5, %10) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(64,0)">) -> !tile.value<"f32", "(64,64)">
      %12 = "tile.transpose"(%11) {order = "(1,0)"} : (!tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
      %13 = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,64)">
      "tile.store"(%9, %13, %12) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,64)">, !tile.value<"f32", "(64,64)">) -> ()
      gpu.return
    }
  }
}
