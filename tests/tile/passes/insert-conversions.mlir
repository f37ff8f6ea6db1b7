// The store of a transposed tile would not coalesce, so the tile goes through shared memory.
// RUN: cute opt %s --arch sm_90a --passes insert-conversions | FileCheck %s --check-prefix CHECK

// CHECK: [[TILE:%.+]] = "tile.load"
// CHECK: [[SCRATCH:%.+]] = "tile.alloc"() {use = "conversion"}
// CHECK-NEXT: "tile.buffer_store"([[TILE]], [[SCRATCH]])
// CHECK-NEXT: [[VIEW:%.+]] = "tile.transpose"([[SCRATCH]])
// CHECK-NEXT: [[CONVERTED:%.+]] = "tile.convert_layout"([[VIEW]]) {method = "shared"}
// CHECK-NEXT: "tile.store"({{.*}}, [[CONVERTED]])

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @transposes_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %c0_i32 = arith.constant 0 : i32
      %c4_i32 = arith.constant 4 : i32
      %c1_i32 = arith.constant 1 : i32
      scf.for %arg2 = %c0_i32 to %c4_i32 step %c1_i32  : i32 {
        %c64_i32 = arith.constant 64 : i32
        %4 = arith.muli %arg2, %c64_i32 : i32
        %5 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
        %6 = "cute.make_tensor"(%0, %5) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %7 = "cute.make_coord"(%4) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=64},0)">
        %8 = "tile.load"(%6, %7) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=64},0)">) -> !tile.value<"f32", "(64,64)">
        %9 = "tile.transpose"(%8) {order = "(1,0)"} : (!tile.value<"f32", "(64,64)">) -> !tile.value<"f32", "(64,64)">
        %10 = "cute.make_tensor"(%2, %5) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
        %11 = "cute.make_coord"(%4) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(0,?{div=64})">
        "tile.store"(%10, %11, %9) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,?{div=64})">, !tile.value<"f32", "(64,64)">) -> ()
      }
      gpu.return
    }
  }
}
