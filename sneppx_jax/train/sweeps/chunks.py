"""Group a sweep's runs by what they compile, and cut each group into chunks that fit the devices' memory."""

from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
import psutil
from jaxtyping import PyTree

from sneppx_jax import autodiff
from sneppx_jax._trees import nbytes
from sneppx_jax.train.layout import Alone, Layout, Sharding, Stacked
from sneppx_jax.train.loop import Loop, Run
from sneppx_jax.train.recipe import Job
from sneppx_jax.train.step import as_weighted, join_memory, split_memory
from sneppx_jax.train.trainer import Trainer, state_shapes

_CPU_BYTES = 1 << 27
"""Larger chunks only slow a CPU down: they leave its caches, and each call faults in their memory afresh."""


def free_memory() -> int:
    """Half of what a device has left. CPU devices share the host's."""
    if stats := jax.local_devices()[0].memory_stats():
        return (stats["bytes_limit"] - stats["bytes_in_use"]) // 2
    return psutil.virtual_memory().available // 2 // jax.local_device_count()


def loops(runs: Sequence[Run], memory: int | None, sharding: Sharding | None) -> Iterator[Loop]:
    """Every chunk of a group has one width, and so one compilation. Sharded runs take all the devices in turn."""
    groups: dict[Hashable, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.job.steps - run.step):  # Chunks of runs that end together.
        groups.setdefault(_signature(run.job), []).append(run)
    for group in groups.values():
        layout: Layout = Alone.create(sharding) if sharding else _widest([run.job for run in group], memory)
        for first in range(0, len(group), layout.width):
            chunk = group[first : first + layout.width]
            yield Loop(chunk, Trainer([run.job for run in chunk], layout))


def _signature(job: Job) -> Hashable:
    batches, structure = jax.tree.flatten((job.batch(0), list(job.held_out())))
    return job.program, structure, tuple(map(np.shape, batches))


def _widest(jobs: Sequence[Job], memory: int | None) -> Stacked:
    """Estimate without compiling, and narrow the chunks if the compiler then needs more."""
    wanted = memory or (_CPU_BYTES if jax.default_backend() == "cpu" else free_memory())
    memory = memory or free_memory()
    each = min(wanted, memory) // _estimate(jobs[0])
    while True:
        chunks = -(-len(jobs) // (max(each, 1) * jax.local_device_count()))
        layout = Stacked.create(-(-len(jobs) // chunks))
        each = layout.width // layout.mesh.size
        if each == 1 or (needed := _bytes_on_a_device(Trainer(jobs[: layout.width], layout))) <= memory:
            return layout
        each = each * memory // needed


def _estimate(job: Job) -> int:
    """Twice the state, and what the loss keeps for its gradient beside the frozen weights."""

    def tape(frozen: PyTree, model: PyTree, batch: PyTree) -> PyTree:
        loss_fn = job.program(frozen, job.numbers).loss_fn
        weights, memory = split_memory(model)
        key = jax.random.PRNGKey(0)
        return autodiff.record(lambda x: as_weighted(loss_fn(join_memory(x, memory), batch, key))[0], weights)[1]

    state = state_shapes(job, Alone.create(None))
    kept = nbytes(jax.eval_shape(tape, job.frozen(), state.model, job.batch(0))) - nbytes(job.frozen())
    return 2 * nbytes(state) + max(kept, 0)


def _bytes_on_a_device(trainer: Trainer) -> int:
    """Beside the frozen weights, which all trials share."""
    memory = trainer.compiled().memory_analysis()
    assert memory is not None
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes - nbytes(trainer.frozen)
