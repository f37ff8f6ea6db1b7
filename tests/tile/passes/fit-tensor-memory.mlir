// Two accumulators of 256 columns would leave no room for A, so only one GEMM keeps tcgen05.
// RUN: cute opt %s --arch sm_100a --passes fit-tensor-memory | FileCheck %s --check-prefix CHECK

// CHECK: "tile.mma"({{.*}}atom = "tcgen05_tile
// CHECK-COUNT-2: "tile.mma"({{.*}}atom = "mma a=f16

!pointer = !cute.ptr<"f32", "gmem", 16 : i64, "">
!matrix = !cute.tensor<!pointer, !cute.layout<"(256,256):(256,1)">>
!a = !tile.value<"f16", "(64,16)">
!b = !tile.value<"f16", "(16,256)">
!c = !tile.value<"f32", "(64,256)">
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @one_0(%out: !matrix) kernel attributes {cute.block = array<i32: 512, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %one = arith.constant 1.000000e+00 : f16
      %zero = arith.constant 0.000000e+00 : f32
      %a = "tile.full"(%one) : (f16) -> !a
      %b = "tile.full"(%one) : (f16) -> !b
      %c = "tile.full"(%zero) : (f32) -> !c
      %0 = "tile.gemm"(%a, %b, %c) {split = "()"} : (!a, !b, !c) -> !c
      %1 = "tile.gemm"(%a, %b, %c) {split = "()"} : (!a, !b, !c) -> !c
      %2 = "tile.gemm"(%a, %b, %c) {split = "()"} : (!a, !b, !c) -> !c
      %at = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      "tile.store"(%out, %at, %0) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !c) -> ()
      "tile.store"(%out, %at, %1) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !c) -> ()
      "tile.store"(%out, %at, %2) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !c) -> ()
      gpu.return
    }
  }
}
