// A row of 1,001 does not spread over 128 threads. The load stops at its true extent, and the
// padding becomes the identity of the reduction.
// RUN: cute opt %s --arch sm_90a --passes pad-extents | FileCheck %s

// CHECK: %[[ROW:.*]] = "tile.load"({{.*}}extents = "(1001)"{{.*}} -> !tile.value<"f32", "(1024)">
// CHECK: %[[FILLED:.*]] = "tile.fill_padding"(%[[ROW]]) {axis = 0 : i64, extent = 1001 : i64, function = "max"}
// CHECK: "tile.reduce"(%[[FILLED]]){{.*}} -> !tile.value<"f32", "(1)">
// CHECK-NOT: extents

!vector = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(4096):(1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @one_0(%x: !vector, %y: !vector) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32} {
      %at = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0)">
      %row = "tile.load"(%x, %at) {axes = "(0)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!vector, !cute.coord<"(0)">) -> !tile.value<"f32", "(1001)">
      %top = "tile.reduce"(%row) {axis = 0, function = "max"} : (!tile.value<"f32", "(1001)">) -> !tile.value<"f32", "(1)">
      "tile.store"(%y, %at, %top) {axes = "(0)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!vector, !cute.coord<"(0)">, !tile.value<"f32", "(1)">) -> ()
      gpu.return
    }
  }
}
