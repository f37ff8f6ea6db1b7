// A role computes a cheap tile again, and reads another role's tile through a view. That tile then
// goes through a pipeline, whose stage the role's four warps commit.
// RUN: cute opt %s --arch sm_90a --passes assign-roles | FileCheck %s --check-prefix ASSIGNED
// RUN: cute opt %s --arch sm_90a --passes specialize-warps | FileCheck %s --check-prefix SPLIT

// ASSIGNED: tile.roles = "other warps=4 registers=0 stages=1"
// ASSIGNED: [[ONES:%.+]] = "tile.full"{{.*}}role = "other"
// ASSIGNED: [[SUM:%.+]] = "tile.pointwise"({{.*}}[[ONES]]){{.*}}role = "other"
// ASSIGNED: [[VIEW:%.+]] = "tile.reshape"([[SUM]]) :
// ASSIGNED: "tile.store"({{.*}}[[VIEW]])

// SPLIT: "tile.make_pipeline"{{.*}}commits = 4
// SPLIT: "tile.pipeline_acquire"
// SPLIT: "tile.buffer_store"
// SPLIT-NEXT: "tile.pipeline_commit"
// SPLIT: {barrier = 15 : i64, first_warp = 4 : i64, name = "other", warps = 4 : i64}
// SPLIT-NOT: "tile.load"
// SPLIT: "tile.pipeline_wait"
// SPLIT: "tile.store"
// SPLIT-NEXT: "tile.pipeline_release"

!matrix = !cute.tensor<!cute.ptr<"f32", "gmem", 4 : i64, "">, !cute.layout<"(32,32):(32,1)">>
!value = !tile.value<"f32", "(32,32)">
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @add_0(%x: !matrix, %out: !matrix) kernel attributes {cute.block = array<i32: 128, 1, 1>, cute.min_blocks = 0 : i32, cute.shared_bytes = 0 : i32, tile.pure} {
      %one = arith.constant 1.0 : f32
      %ones = "tile.full"(%one) : (f32) -> !value
      %at = "cute.make_coord"() {operandSegmentSizes = array<i32: 0, 0>} : () -> !cute.coord<"(0,0)">
      %loaded = "tile.load"(%x, %at) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!matrix, !cute.coord<"(0,0)">) -> !value
      %sum = "tile.pointwise"(%loaded, %ones) {function = "add", operandSegmentSizes = array<i32: 1, 1, 0>, requested_role = "other warps=4 registers=0 stages=1"} : (!value, !value) -> !value
      "tile.store"(%out, %at, %sum) {axes = "(0,1)", evict_first = false, gathered = "()", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 1>} : (!matrix, !cute.coord<"(0,0)">, !value) -> ()
      gpu.return
    }
  }
}
