"""The state of a launch. All that is below a `Cluster` belongs to the one core that runs it."""

from __future__ import annotations

from enum import IntEnum

from cute.executor.language import Embedded, Field, Floats, Registers, String, Struct, Words
from cute.isa.nvidia.targets import NAMED_BARRIERS

MESSAGE_BYTES = 8192
NAME_BYTES = 128
SIZE_CLASSES = 32
EVENT_BUCKETS = 64
SCOPES = 3
MAX_MMA_COLUMNS, MAX_MMA_DEPTH, MMA_ROWS = 256, 32, 16


class Clock(Registers):
    """A vector clock. See `clocks`."""


class BarrierClocks(Struct):
    """A barrier's clocks: the join of all arrivals so far, and of those in completed phases."""

    arrivals = Field(Clock)
    released = Field(Clock)


class Import(Struct):
    """Another cluster's release, which `actor` observed at `epoch`. See `releases`.

    If that read was relaxed, `acquired` is the import that a later fence made of it.
    """

    next = Field("Import")
    actor = Field()
    epoch = Field()
    release = Field("Release")
    acquired = Field("Import")


class History(Struct):
    """What outlasts a cluster: its releases to the grid, and its imports, each newest first."""

    index = Field()
    releases = Field("Release")
    first_serial = Field()
    imports = Field(Import)


class Pending(Struct):
    """An asynchronous operation that has yet to take effect."""

    next = Field("Pending")
    group = Field()
    thread = Field("Thread")
    site = Field(String)


class Queue(Struct):
    """`groups` counts the commits so far."""

    first = Field(Pending)
    last = Field(Pending)
    groups = Field()


class Wait(IntEnum):
    """What a thread is suspended for."""

    YIELD = 0
    WARP = 1
    BARRIER = 2
    CLUSTER = 3
    MBARRIER = 4
    WARPGROUP = 5
    REGISTERS = 6
    POLL = 7
    TENSOR_MEMORY = 8
    PEER = 9


class Thread(Struct):
    """It can run when the word at `watch` differs from `watched`.

    `actor` is its number in the cluster, and `number` that in its block.
    """

    watch = Field(Words)
    watched = Field()
    stack_pointer = Field()
    idle_loop = Field()
    """The number of the loop that it is in, if the last iteration changed nothing; else 0."""
    idle_iterations = Field()
    effects = Field()
    """Counts what it changes inside `while` loops."""
    polls = Field()
    iterations = Field()
    # What it waits for
    reason = Field()
    subject = Field()
    site = Field(String)
    # Its operands in a warp collective
    instruction = Field()
    lanes = Field()
    operands = Embedded(Words, 4)
    result = Field()
    # Asynchronous operations
    copies = Embedded(Queue)
    copies_made = Field()
    stores = Embedded(Queue)
    unread_stores = Field(Pending)
    stores_to_write = Field()
    wgmma_groups_done = Field()
    wgmma_fences = Field()
    cluster_arrivals = Field()
    cluster_waits = Field()
    written_epoch = Field()
    """The epoch of its last TMA store that has reached global memory."""
    first_redundant_store = Field()
    """The epoch at which it first stored a value that another thread had stored there."""
    # Fences and atomics, by scope
    fence_scopes = Field()
    """A mask of the `fence_clocks` that are in use."""
    fence_copies = Embedded(Words, SCOPES)
    earlier_fences = Embedded(Words, SCOPES)
    """The epoch of the fence before its last."""
    has_acquired = Field()
    observed_clocks = Embedded(Words, SCOPES - 1)
    last_imports = Embedded(Words, 2)
    # These stay the same from one cluster to the next.
    actor = Field()
    number = Field()
    lane = Field()
    position = Embedded(Words, 3)
    stack_top = Field()
    cluster = Field("Cluster")
    block = Field("Block")
    warp = Field("Warp")
    clock = Field(Clock)
    fence_clocks = Field(Clock)


class Warp(Struct):
    """`launched`, `live` and `waiting` are masks of lanes. `version` changes when those do."""

    lanes = Field(Thread)
    lane_count = Field()
    number = Field()
    launched = Field()
    live = Field()
    waiting = Field()
    version = Field()
    wgmmas = Embedded(Queue)
    registers = Field()


class NamedBarrier(Struct):
    arrived = Field()
    expected = Field()
    phase = Field()
    last_thread = Field(Thread)
    last_site = Field(String)
    sync = Embedded(BarrierClocks)


class RemoteAccess(Struct):
    """A thread's latest use of another block's shared memory."""

    site = Field(String)
    epoch = Field()
    cluster_arrivals = Field()


class Block(Struct):
    """`mbarriers` has a word for each 8 bytes of shared memory, and `accesses` one for each 16."""

    rank = Field()
    position = Embedded(Words, 3)
    position_in_cluster = Embedded(Words, 3)
    warps = Field(Warp)
    live_warps = Field()
    exited = Field(Thread)
    spare_registers = Field()
    barriers = Embedded(NamedBarrier, NAMED_BARRIERS)
    shared = Field()
    mbarriers = Field(Words)
    accesses = Field(Words)
    remote_accesses = Field(RemoteAccess)
    cluster_waits = Field()
    tensor_memory = Field()
    on_exit = Field()
    """A function of the block, or 0. Its last thread calls it."""
    has_failed_to_cancel = Field()
    exits = Embedded(BarrierClocks)
    relaxed_arrivals = Embedded(BarrierClocks)


class SharedArray(Struct):
    start = Field()
    count = Field()
    element_bytes = Field()
    element_type = Field(String)
    site = Field(String)


class Tensor(Struct):
    """An argument of the host function."""

    name = Field(String)
    first = Field()
    element_bytes = Field()
    rank = Field()
    extents = Field(Words)
    strides = Field(Words)


class Span(Struct):
    """The bytes from a tensor's lowest to its highest."""

    low = Field()
    high = Field()
    has_gaps = Field()


class Gpu(Struct):
    """The GPU that the CPU stands for, as `abi.gpu_words` lists it."""

    warp_size = Field()
    multiprocessors = Field()
    resident_blocks = Field()
    resident_warps = Field()
    shared_bytes = Field()
    reserved_shared_bytes = Field()
    registers_per_lane = Field()
    """The warps of a multiprocessor share this many for each lane."""
    flushes_atomics = Field()


class Launch(Struct):
    """`epoch` changes whenever any cluster makes progress."""

    gpu = Field(Gpu)
    kernel = Field()
    parameters = Field()
    grid = Field(Words)
    block = Field(Words)
    cluster = Field(Words)
    clusters_along = Embedded(Words, 3)
    block_threads = Field()
    block_warps = Field()
    cluster_blocks = Field()
    actors = Field()
    """The threads of a cluster, with each block's rounded up to whole warps."""
    shared_bytes = Field()
    allocated_bytes = Field()
    stack_bytes = Field()
    registers = Field()
    arrays = Field(SharedArray)
    array_count = Field()
    tensors = Field(Tensor)
    spans = Field(Span)
    tensor_count = Field()
    traits = Field()
    is_checked = Field()
    clock_length = Field()
    """0 unless the launch is checked."""
    shadow = Field()
    clusters = Field()
    max_resident = Field()
    workers = Field("Worker")
    worker_count = Field()
    is_stopped = Field()
    is_interrupted = Field()
    error = Field(String)
    message = Embedded(Words, MESSAGE_BYTES // 8)
    # All the workers write these, so they are kept out of the other fields' cache lines.
    next_cluster = Field()
    resident = Field()
    working = Field()
    epoch = Field()
    releases_lock = Field()
    releases = Field()
    searches = Field()


class Worker(Struct):
    """One core. `stuck_at` is the launch's epoch when this last found nothing to do."""

    launch = Field(Launch)
    handle = Field()
    exit_stack_pointer = Field()
    clusters = Field("Cluster")
    spare_clusters = Field("Cluster")
    stuck_at = Field()
    first_stuck = Field()
    is_caller = Field()
    next_signal_check = Field()
    chunks = Field(Words)
    heap = Field()
    heap_end = Field()
    message_length = Field()
    message = Embedded(Words, MESSAGE_BYTES // 8)
    names_made = Field()
    names = Embedded(Words, 2 * NAME_BYTES // 8)


class Cluster(Struct):
    """The blocks that run together, at the start of the mapping that holds all their state."""

    launch = Field(Launch)
    worker = Field(Worker)
    next = Field("Cluster")
    mapped_bytes = Field()
    blocks = Field(Block)
    warps = Field(Warp)
    threads = Field(Thread)
    memories = Field()
    stacks = Field()
    register_states = Field()
    clocks = Field(Clock)
    generation = Field()
    """Larger for each cluster that uses this mapping, which invalidates old register states."""
    has_used_clocks = Field()
    mma_a = Embedded(Registers, MMA_ROWS * MAX_MMA_DEPTH)
    mma_b = Embedded(Registers, MAX_MMA_DEPTH * MAX_MMA_COLUMNS)
    mma_result = Embedded(Floats, MMA_ROWS * MAX_MMA_COLUMNS)
    # These start as zero for each cluster.
    position = Embedded(Words, 3)
    index = Field()
    stack_pointer = Field()
    live = Field()
    has_advanced = Field()
    may_be_waiting = Field()
    passes = Field()
    async_ops = Embedded(Queue)
    cancel_requests = Field()
    arrived = Field()
    phase = Field()
    sync = Embedded(BarrierClocks)
    history = Field(History)
    events = Embedded(Words, EVENT_BUCKETS)
    fence_scopes = Field()
    sequences = Field(Words)
    unfenced_imports = Field(Import)
    found_release = Field("Release")
    found_through = Field(Import)
    """The result of the last search for a release, and the import that led to it."""
    engine_epochs = Field(Clock)
    scratch_clock = Field(Clock)
    chunks = Field(Words)
    heap = Field()
    heap_end = Field()
    free = Embedded(Words, SIZE_CLASSES)
