"""One call's tasks, shared among the calling thread and helpers from XLA's pool.

Each worker starts on its own run of the tasks, whose data the kernel before has likely left in its cache, and then
takes from the others' runs. So the call never waits for a helper to start. Workers recruit each other in a tree, and
only while tasks are left.
"""

from sneppx_kernels.runtime import abi, threads
from sneppx_kernels.runtime.call_frame import (
    PLAN_SCRATCH_BYTES,
    PLAN_SETTINGS,
    PLAN_TASKS,
    failed,
    locate,
    plan_of,
    table_bytes,
)
from sneppx_kernels.runtime.host import ALIGNMENT
from sneppx_kernels.runtime.native import WORD, atomic_add, atomic_read, call, call_xla, read, symbol, write
from sneppx_kernels.runtime.target import compiled, inlined

FAN_OUT = 4
"""How many helpers each worker recruits."""

TENURE = 2_000_000
"""Nanoseconds after which a helper goes back to the pool in any case, so that other programs' work gets its turn."""

# A job is a cache line of what is only read, one of counters, and one for each run.
# A helper may start after the call has returned, so the job is freed by its last owner.
_WORKERS, _FRAME, _TASK, _HELPER, _MORE_CALLS_EXPECTED, _OUT_OF_MEMORY = range(0, 6 * WORD, WORD)
_OPEN_RUNS, _DONE, _OWNERS = range(ALIGNMENT, ALIGNMENT + 3 * WORD, WORD)
_FIRST_RUN = 2 * ALIGNMENT
_RUN_NEXT, _RUN_END, _RUN_JOB, _RUN_WORKER = range(0, 4 * WORD, WORD)

_helper_address = symbol("sneppx_helper")


@inlined
def _run_of(job: int, worker: int) -> int:
    return job + _FIRST_RUN + ALIGNMENT * worker


@inlined
def _release(job: int) -> None:
    if atomic_add(job + _OWNERS, -1) == 1:
        threads.free(job)


@inlined
def _recruit(job: int, worker: int) -> None:
    """Start a worker's children: one that waits in its seat, or else a thread of the pool."""
    frame = read(job + _FRAME)
    api = read(frame + abi.FRAME_API)
    first = FAN_OUT * worker + 1
    for child in range(first, min(first + FAN_OUT, read(job + _WORKERS))):
        run = _run_of(job, child)
        atomic_add(job + _OWNERS, 1)
        if not threads.hand_over(child, run):
            error = call_xla(read(api + abi.API_SCHEDULE), read(frame + abi.FRAME_CONTEXT), read(job + _HELPER), run)
            if failed(api, error):
                _release(job)


@inlined
def _claim(job: int, run: int) -> int:
    """The run's next task, or -1. Looking first keeps a finished run's cache line where it is."""
    end = read(run + _RUN_END)
    if atomic_read(run + _RUN_NEXT) >= end:
        return -1
    task = atomic_add(run + _RUN_NEXT, 1)
    if task == end - 1:
        atomic_add(job + _OPEN_RUNS, -1)
    return task if task < end else -1


@compiled
def _work(job: int, worker: int) -> int:
    """Run tasks until none is left, and return how many. The frame lives only as long as the worker holds a task."""
    frame = read(job + _FRAME)
    workers = read(job + _WORKERS)
    memory = memory_bytes = 0  # The memory has a table of the buffers, and then the scratch.
    located = -1  # The example that the table describes.
    done = 0
    visited = 0  # The runs that it has found empty, from its own onwards.
    while visited < workers:
        task = _claim(job, _run_of(job, (worker + visited) % workers))
        if task < 0:
            if atomic_read(job + _OPEN_RUNS) == 0:
                break
            visited += 1
            continue
        plan = plan_of(frame)
        if done == 0:
            _recruit(job, worker)
            memory_bytes = table_bytes(frame) + read(plan + PLAN_SCRATCH_BYTES)
            memory = threads.scratch(memory_bytes)
        done += 1
        if memory == 0:
            write(job + _OUT_OF_MEMORY, 1)
            continue
        example, index = divmod(task, read(plan + PLAN_TASKS))
        if example != located:
            locate(frame, example, memory)
            located = example
        call(read(job + _TASK), index, memory, memory + table_bytes(frame), plan + PLAN_SETTINGS)
    if memory_bytes > threads.KEPT_SCRATCH:
        threads.drop_scratch()
    return done


def helper(run: int) -> int:
    """What a thread of XLA's pool runs: its part of one job, and of each job that follows closely."""
    worker = read(run + _RUN_WORKER)
    end_of_tenure = threads.now() + TENURE
    while run:
        job = read(run + _RUN_JOB)
        done = _work(job, worker)
        now = threads.now()
        # It is seated before the call can end, or the next call would wake another thread.
        stays = read(job + _MORE_CALLS_EXPECTED) != 0 and now < end_of_tenure and threads.sit_down(worker)
        atomic_add(job + _DONE, done)
        _release(job)
        idle_since = now if done else threads.last_call_ended()
        run = threads.wait_for_work(worker, idle_since + threads.LINGER) if stays else 0
    return 0


@inlined
def run_tasks(frame: int, task: int, total: int, workers: int) -> bool:
    """Call the function at `task` for `total` tasks, on at most as many workers. False if memory ran out."""
    job = threads.allocate(ALIGNMENT, _FIRST_RUN + ALIGNMENT * workers)
    if job == 0:
        return False
    write(job + _WORKERS, workers)
    write(job + _FRAME, frame)
    write(job + _TASK, task)
    write(job + _HELPER, _helper_address())
    write(job + _MORE_CALLS_EXPECTED, workers > 1 and threads.now() - threads.last_call_ended() < threads.LINGER)
    write(job + _OUT_OF_MEMORY, 0)
    write(job + _OPEN_RUNS, workers)
    write(job + _DONE, 0)
    write(job + _OWNERS, 1)
    for worker in range(workers):
        run = _run_of(job, worker)
        write(run + _RUN_NEXT, total * worker // workers)
        write(run + _RUN_END, total * (worker + 1) // workers)
        write(run + _RUN_JOB, job)
        write(run + _RUN_WORKER, worker)

    left_to_helpers = total - _work(job, 0)
    while atomic_read(job + _DONE) < left_to_helpers:
        threads.yield_core()
    if workers > 1:
        threads.note_end_of_call()
    had_memory = read(job + _OUT_OF_MEMORY) == 0
    _release(job)
    return had_memory
