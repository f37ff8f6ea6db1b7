// The gather runs once, so the wait for the setup of its barrier is put off until the send.
// RUN: cute opt %s --arch sm_90a --passes expand-all-gather | FileCheck %s --check-prefix CHECK

// CHECK: [[TILES:%.+]] = "tile.alloc"() {permanent = true} : () -> !tile.buffer<"f32", "(2,8,32)"
// CHECK: [[CHANNEL:%.+]] = "tile.mbarrier"
// CHECK: "isa.cluster_arrive"
// CHECK-NOT: "isa.cluster_wait"
// CHECK: "tile.cluster_send"({{.*}}, [[TILES]], [[CHANNEL]]){{.*}}sync = "wait"
// CHECK: "tile.mbarrier_wait"([[CHANNEL]])
// CHECK-NEXT: "tile.reduce"([[TILES]])

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @gather_0(%arg0: !matrix, %arg1: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.cluster = array<i32: 2, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32} {
      %0 = "cute.iterator_of"(%arg0) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %2 = "cute.iterator_of"(%arg1) : (!matrix) -> !cute.ptr<"f32", "gmem", 16 : i64, "">
      %4 = "isa.special_register"() {register = "ctaid.x"} : () -> i32
      %5 = "isa.special_register"() {register = "ctaid.y"} : () -> i32
      %6 = "isa.special_register"() {register = "ctaid.z"} : () -> i32
      %c8_i32 = arith.constant 8 : i32
      %7 = arith.muli %4, %c8_i32 : i32
      %8 = "cute.make_layout"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.layout<"(256,256):(256,1)">
      %9 = "cute.make_tensor"(%0, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      %10 = "cute.make_coord"(%7) {operandSegmentSizes = array<i32: 1, 0>} : (i32) -> !cute.coord<"(?{div=8},0)">
      %11 = "tile.load"(%9, %10) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(?{div=8},0)">) -> !tile.value<"f32", "(8,32)">
      %12 = "tile.all_gather"(%11) : (!tile.value<"f32", "(8,32)">) -> !tile.value<"f32", "(2,8,32)">
      %13 = "tile.reduce"(%12) {axis = 0 : i64, function = "add"} : (!tile.value<"f32", "(2,8,32)">) -> !tile.value<"f32", "(1,8,32)">
      %14 = "tile.reshape"(%13) : (!tile.value<"f32", "(1,8,32)">) -> !tile.value<"f32", "(8,32)">
      %15 = "cute.make_tensor"(%2, %8) : (!cute.ptr<"f32", "gmem", 16 : i64, "">, !cute.layout<"(256,256):(256,1)">) -> !matrix
      "tile.store"(%15, %10, %14) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(?{div=8},0)">, !tile.value<"f32", "(8,32)">) -> ()
      gpu.return
    }
  }
}
