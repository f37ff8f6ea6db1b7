"""One core's part of a launch. It runs one cluster at a time, and starts more if that one waits."""

from __future__ import annotations

from cute.core.numeric import Int64, select
from cute.dialects.targets import native as c
from cute.executor import fibers, polling
from cute.executor.clusters import map_cluster, run_pass, set_up_cluster
from cute.executor.deadlocks import report_deadlock
from cute.executor.heap import free_heap
from cute.executor.language import Word, Words, fetch_and_add, libc, native
from cute.executor.signals import check_signals
from cute.executor.state import Cluster, Worker

FINISHED = 2**62
_PASSES_PER_SLICE = 16


@native
def start_cluster(worker: Worker) -> Word:
    """Start the next cluster, if there is one and it could be resident on the GPU."""
    launch = worker.launch
    if launch.next_cluster >= launch.clusters or launch.resident >= launch.max_resident:
        return False
    fits = fetch_and_add(launch.address_of("resident"), 1) < launch.max_resident
    index = fetch_and_add(launch.address_of("next_cluster"), fits)
    if not fits or index >= launch.clusters:
        fetch_and_add(launch.address_of("resident"), -1)
        return False
    cluster = worker.spare_clusters
    if cluster.exists:
        worker.spare_clusters = cluster.next
    else:
        cluster = map_cluster(worker)
    cluster.next, worker.clusters = worker.clusters, cluster
    set_up_cluster(cluster, index)
    return True


@native
def run_slice(cluster: Cluster) -> Word:
    """Run a cluster for one time slice. Returns whether it made progress."""
    worker = cluster.worker
    for passes in range(_PASSES_PER_SLICE):
        if not run_pass(cluster) and not worker.launch.is_stopped:
            report_deadlock(cluster, False)  # Its threads all wait for each other.
        check_signals(worker)
        if not cluster.live or not cluster.has_advanced:
            return passes > 0 or cluster.has_advanced != 0
    return True


@native
def run_round(worker: Worker) -> Word:
    """Give each cluster a time slice. If they all seem to wait, double the number of clusters."""
    link, has_advanced = Words(worker.address_of("clusters")), False
    running, waiting = Int64(0), Int64(0)
    while (cluster := Cluster(link[0])).exists:
        has_advanced |= run_slice(cluster) != 0
        if cluster.live:
            running += 1
            waiting += cluster.may_be_waiting or not cluster.has_advanced
            link = Words(cluster.address_of("next"))
        else:
            free_heap(cluster)
            link[0], cluster.next = cluster.next, worker.spare_clusters
            worker.spare_clusters = cluster
            fetch_and_add(worker.launch.address_of("resident"), -1)
    if waiting == running:
        for _ in range(running or 1):
            has_advanced |= start_cluster(worker) != 0
    return has_advanced


@native
def first_if_stuck(worker: Worker, is_new_epoch: Word) -> Cluster:
    """The worker's lowest cluster, if none has made progress since the launch's epoch began."""
    cluster, first, is_stuck = worker.clusters, worker.clusters, True
    while cluster.exists:
        if is_new_epoch:
            polling.reset_idle_counts(cluster)
        is_stuck &= polling.is_spinning(cluster) != 0
        first, cluster = cluster, cluster.next
    return Cluster(select(is_stuck, first.address, 0))


@native
def should_report(worker: Worker, epoch: Word) -> Word:
    """Whether all are stuck, and this one has the lowest cluster."""
    launch = worker.launch
    for index in range(launch.worker_count):
        other = launch.workers.at(index)
        if other.stuck_at < epoch or other.first_stuck < worker.first_stuck:
            return False
    return fetch_and_add(launch.address_of("epoch"), 0) == epoch


@native
def run_clusters(worker: Worker) -> None:
    launch, quiet_epoch = worker.launch, Int64(0)
    while not launch.is_stopped and (
        worker.clusters.exists or launch.next_cluster < launch.clusters
    ):
        epoch = fetch_and_add(launch.address_of("epoch"), 0)
        if run_round(worker):
            fetch_and_add(launch.address_of("epoch"), 1)
            continue
        first, quiet_epoch = first_if_stuck(worker, epoch != quiet_epoch), epoch
        if first.exists or not worker.clusters.exists:
            worker.first_stuck = first.index if first.exists else FINISHED
            worker.stuck_at = epoch
            if first.exists and should_report(worker, epoch):
                report_deadlock(first, True)
        check_signals(worker)
        libc("sched_yield")
    fibers.switch(c.stack(8), worker.exit_stack_pointer)


@native
def work(worker: Worker) -> None:
    fibers.start(worker.address_of("exit_stack_pointer"), 0, run_clusters, worker)
    worker.first_stuck = worker.stuck_at = FINISHED
    for first in (worker.clusters, worker.spare_clusters):
        cluster = first
        while cluster.exists:
            following = cluster.next
            free_heap(cluster)
            libc("munmap", cluster, cluster.mapped_bytes)
            cluster = following
    fetch_and_add(worker.launch.address_of("working"), -1)
