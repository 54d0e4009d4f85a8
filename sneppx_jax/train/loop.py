"""The training loop: resume, step, evaluate, log and save. It drives one run, or a sweep's runs side by side."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from sneppx_jax._core.freed_memory import trim_heap
from sneppx_jax._core.trees import nbytes
from sneppx_jax.train import compiled, hosts, optimizers, parts, report
from sneppx_jax.train.compiled import RunState
from sneppx_jax.train.evaluation import Score
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.layout import Layout, StackedRuns, map_on_host
from sneppx_jax.train.run import Run

SECONDS_A_CALL = 1.0
_BATCH_BYTES_A_CALL = 1 << 24
_MAX_ARCHIVE_BYTES = 1 << 24

Stop = Callable[[], bool]


class Loop:
    """Runs of one recipe that step together. One that has ended or diverged rides along, and is ignored.

    Lists have an entry, and arrays a row, for each run.
    """

    def __init__(self, runs: Sequence[Run], layout: Layout) -> None:
        self.runs = runs
        self.layout = layout
        self.frozen = layout.place(runs[0].frozen())
        self.shapes = runs[0].state_shapes(layout.single)
        self.signal = 0  # The one that ended the loop, on any host.

        hyperparameters = layout.stack([run.hyperparameters for run in runs])
        self._recipe = runs[0].make_recipe, layout, self.frozen, hyperparameters  # How each compiled call starts.
        self._first_batch = map_on_host(np.asarray, runs[0].batch(0))
        self._next_batches: dict[tuple[Run, int], PyTree] = {}
        self._has_stepped = False

    @functools.cached_property
    def max_steps_a_call(self) -> int:
        """On a CPU, XLA takes a convolution's gradient ten times as slowly inside a loop, so such a step gets none."""
        batches_a_call = _BATCH_BYTES_A_CALL // max(1, nbytes(self._first_batch))
        steps = min(max(1, batches_a_call), compiled.MAX_STEPS_A_CALL)
        is_on_cpu = self.layout.mesh.devices.flat[0].platform == "cpu"
        if is_on_cpu and "stablehlo.convolution" in self._lower(steps).as_text():
            return 1
        return steps

    def resume(self, prepare_step: bool = False) -> None:
        """Take each run's state from its folder, or make a new one.

        With `prepare_step`, the step is traced and its kernels are compiled while XLA compiles what makes a state.
        """
        states = []
        for run in self.runs:
            state = self._restored(run) or self._first_state(run, prepare_step)
            if isinstance(self.layout, StackedRuns):
                state = map_on_host(np.asarray, state)  # The device need not hold each state twice.
            states.append(state)
        self.state: RunState = self.layout.stack(states)

    def _restored(self, run: Run) -> RunState | None:
        if run.folder is None:
            return run.state and parts.with_structure(self.shapes, run.state)
        run.step, state = self._latest(run.folder)
        with hosts.together():
            if hosts.is_first():
                run.folder.rewind(run.step)
        run.saved_step = run.step
        run.records = run.folder.records(run.step)
        return state

    def _latest(self, folder: RunFolder) -> tuple[int, RunState | None]:
        """Earlier releases stored no average of a schedule-free optimizer. The next step derives it."""
        if not optimizers.is_schedule_free(self.shapes.train.opt_state):
            return folder.latest(self.shapes)
        step, state = folder.latest(folder.matching(self.shapes))
        if state is not None and state.average is None:
            state = state._replace(average=jax.tree.map(lambda x: x.copy(), state.train.model))  # A step donates both.
        return step, state

    def _first_state(self, run: Run, prepare_step: bool) -> RunState:
        single = self.layout.single
        frozen = self.frozen if single is self.layout else single.place(run.frozen())
        model = single.place(run.pretrained())
        arguments = run.make_recipe, single, frozen, run.hyperparameters, np.int32(run.seed), model
        if prepare_step:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(compiled.start.lower(*arguments).compile)  # The call below reuses it, or raises its error.
                self._lower(self.max_steps_a_call)
        return parts.with_structure(self.shapes, compiled.start(*arguments))

    def train(self, stop: Stop, signal: Callable[[], int]) -> Iterator[None]:
        """Train, yielding about once a second. When `stop()` turns true or a signal comes, every run is saved first."""
        steps_a_call = 1
        stopping = False
        with contextlib.ExitStack() as stack:
            boards = {run: stack.enter_context(report.tensorboard(run)) for run in self.runs}
            while not stopping and (active := [run for run in self.runs if run.active]):
                count = min(steps_a_call, *(run.steps_to_event for run in active))
                records, seconds_a_step = self._step(active, count)

                wanted = min(math.ceil(SECONDS_A_CALL / seconds_a_step), self.max_steps_a_call)
                steps_a_call, stop_asked, self.signal = hosts.largest(wanted, bool(stop()), signal())
                stopping = bool(stop_asked or self.signal)

                try:
                    # After a signal there may be only seconds left, and they go to the checkpoint.
                    self._add_scores(records, now=bool(stop_asked))
                finally:
                    due = [run for run in active if run.is_due(run.checkpoint_every, now=stopping)]
                    self._log(records, due)
                self._save(due)
                for run, new in records.items():
                    boards[run](new)
                yield

    def _step(self, active: list[Run], count: int) -> tuple[dict[Run, list[Record]], float]:
        """Take `count` steps. Returns the records of those that were finite, and the seconds that each took."""
        start = time.perf_counter()
        batches = {run: [self._batch(run, run.step + i) for i in range(count)] for run in active}
        spare = batches[active[0]]
        metrics = self.advance([batches.get(run, spare) for run in self.runs])
        seconds = (time.perf_counter() - start) / count

        records: dict[Run, list[Record]] = {run: [] for run in active}
        names = ["loss", "grad_norm", *(name for name in metrics if name not in ("loss", "grad_norm"))]
        table = np.stack([metrics[name] for name in names], axis=-1).tolist()
        for run, steps in zip(self.runs, table, strict=True):
            if run not in records:
                continue
            speed = {run.speed_unit.name: round(run.speed_unit.scale / seconds, 1)}
            for values in steps:
                record = {"step": run.step + 1} | dict(zip(names, values, strict=True)) | speed
                finite = math.isfinite(record["loss"]) and math.isfinite(record["grad_norm"])
                run.require(finite, "the loss or its gradient", run.step + 1)
                if run.failure:
                    break
                records[run].append(record)
                run.step += 1
        return records, seconds

    def advance(self, batches: Sequence[Sequence[PyTree]]) -> dict[str, Float[np.ndarray, "runs steps"]]:
        """Take a step for each of a run's batches. How steps are grouped into calls never changes a bit."""
        count = len(batches[0])
        stacked = self._stacked(batches, self.max_steps_a_call)
        self.state, metrics = compiled.advance(
            *self._recipe, self.state, stacked, np.int32(count), self.max_steps_a_call > 1
        )
        if not self._has_stepped:  # The step is compiled, and has only begun to fill its memory.
            trim_heap()
            self._has_stepped = True
        self._prefetch(count)
        return {name: np.asarray(values)[: len(self.runs), :count] for name, values in metrics.items()}

    def _prefetch(self, count: int) -> None:
        """While the devices take `count` steps, make the batches of as many more, up to the next save or score."""
        for run in self.runs:
            ahead = min(2 * count, run.steps_to_event) if run.active else 0
            for step in range(run.step + count, run.step + ahead):
                self._next_batches[run, step] = self._batch(run, step)

    def _batch(self, run: Run, step: int) -> PyTree:
        return self._next_batches.pop((run, step)) if (run, step) in self._next_batches else run.batch(step)

    def compile(self) -> jax.stages.Compiled:
        """The call that `advance` makes, compiled before there is a state. `advance` then reuses it."""
        return self._lower(self.max_steps_a_call).compile()

    def _lower(self, steps_a_call: int) -> jax.stages.Lowered:
        state = self.layout.stack_shapes(self.shapes)
        batches = self._stacked([[self._first_batch]] * len(self.runs), steps_a_call)
        return compiled.advance.lower(*self._recipe, state, batches, np.int32(1), steps_a_call > 1)

    def _stacked(self, batches: Sequence[Sequence[PyTree]], steps_a_call: int) -> PyTree:
        """Each run's batches along an axis of steps, padded to the length that every call has."""

        def stack_steps(first: np.ndarray, *steps: np.ndarray) -> np.ndarray:
            for x in steps:
                if np.shape(x) != first.shape:
                    raise ValueError(f"every batch must have the same shapes, got {first.shape} and {np.shape(x)}")
            padding = [first] * (steps_a_call - len(steps))
            return np.stack([*steps, *padding])

        stacked = [map_on_host(stack_steps, self._first_batch, *steps) for steps in batches]
        return self.layout.stack_batches(stacked, axis=1)

    def evaluate(self) -> list[Record]:
        """The mean score over the held-out batches, and the mean of each metric that comes with it."""
        score_name = self.runs[0].score_unit.name
        totals: dict[str, np.ndarray] = {}
        total_weight = np.zeros(len(self.runs))
        with np.errstate(all="ignore"):
            for batches in zip(*(run.held_out for run in self.runs), strict=True):
                mean, weight, metrics = self._score(self.state.model, batches)
                if score_name.removeprefix("val_") in metrics:
                    raise ValueError(f"the log has its own {score_name!r}; give the score's metric another name")
                means = {score_name: mean} | {f"val_{name}": values for name, values in metrics.items()}
                for name, values in means.items():
                    totals[name] = totals.get(name, 0) + np.where(weight > 0, values * weight, 0)
                total_weight += weight
            scores = {name: total / total_weight for name, total in totals.items()}
            scores[score_name] *= [run.score_unit.scale for run in self.runs]
        return [{name: float(values[index]) for name, values in scores.items()} for index in range(len(self.runs))]

    def _score(self, model: PyTree, batches: Sequence[PyTree]) -> Score:
        """With an entry for each run in each of its arrays."""
        score = compiled.score(*self._recipe, model, self.layout.stack_batches(batches, axis=0))
        return jax.tree.map(lambda values: np.array(values, np.float64)[: len(self.runs)], score)

    def _add_scores(self, records: dict[Run, list[Record]], now: bool) -> None:
        due = {run for run in records if run.held_out and run.is_due(run.eval_every, now)}
        if not due:
            return
        for run, scores in zip(self.runs, self.evaluate(), strict=True):
            if run in due:
                run.require(math.isfinite(scores[run.score_unit.name]), "the held-out loss", run.step)
                if run.failure is None:
                    records[run][-1] |= scores

    def _log(self, records: dict[Run, list[Record]], due_to_save: list[Run]) -> None:
        saving = set(due_to_save)
        with hosts.together():
            for run, new in records.items():
                run.records += new
                if run.folder and hosts.is_first():
                    run.folder.log(new, sync=run in saving)

    def _save(self, due: list[Run]) -> None:
        if not due:
            return
        saving = set(due)
        as_archive = isinstance(self.layout, StackedRuns) and nbytes(self.shapes) <= _MAX_ARCHIVE_BYTES
        for run, sound, state in zip(self.runs, self._is_sound(), self.states(), strict=True):
            if run not in saving:
                continue
            run.require(sound, "the model", run.step)
            if run.folder is None or not sound:
                continue
            if as_archive:
                run.folder.checkpoints.save_archive(run.step, state)
            else:
                run.folder.checkpoints.save(run.step, self.layout.single.place(state))
            run.saved_step = run.step

    def _is_sound(self) -> Bool[np.ndarray, " runs"]:
        """A step's loss is from before its update, so the latest weights are untried. Try them."""
        batches = [run.held_out[0] if run.held_out else run.batch(0) for run in self.runs]
        scores = self._score(self.state.train.model, batches).mean
        finite = np.asarray(compiled.is_finite(self.layout, self.state))[: len(self.runs)]
        return np.isfinite(scores) & finite

    def states(self) -> list[RunState]:
        return self.layout.unstack(self.state, len(self.runs))
