"""Both sides start from the same weights and adapters, and take the same batches. Their first steps must agree."""

import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import sneppx_jax as sx
from experiments.benchmarks.fine_tuning import theirs
from experiments.benchmarks.fine_tuning.data import conversations, text_batches
from experiments.benchmarks.fine_tuning.models import cut_down
from experiments.benchmarks.fine_tuning.ours import Ours
from experiments.benchmarks.fine_tuning.theirs import Theirs, keeping_freed_memory
from experiments.benchmarks.fine_tuning.work import SMALL, Method, Precision, Work
from experiments.benchmarks.harness import report

TOLERANCE = {"float32": 2e-3, "bfloat16": 0.05, "int8": 0.05}
"""For the loss and the gradient's norm, relative to PEFT's."""

Turn = Callable[[int], object]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def fastest_turns(contenders: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """Each one's least seconds over alternating turns. Turn 0, which compiles and allocates, is the caller's."""
    seconds = dict.fromkeys(contenders, np.inf)
    for number in range(1, rounds + 1):
        for name, turn in contenders.items():
            start = time.perf_counter()
            turn(number)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def peers(work: Work, ours: Ours, batches: Sequence[theirs.Batch], modes: Sequence[str]) -> dict[str, Theirs]:
    """Beside INT8 weights, the peer has float32 ones."""
    if work.precision == "int8":
        work = dataclasses.replace(work, precision="float32")
    with scratch() as folder:
        adapters = folder if work.method == "lora" else None
        if adapters:
            sx.zoo.save_adapters(ours.adapted(), adapters)
        return {mode: Theirs(work, batches, adapters, compiled=mode == "compiled") for mode in modes}


def _with_kept_memory(step: Turn) -> Turn:
    return keeping_freed_memory()(step)


def unpacked(batches: Sequence[sx.data.Batch]) -> list[theirs.Batch]:
    return [theirs.Batch(batch.inputs, batch.targets) for batch in batches]


def steps(
    model: str = SMALL,
    method: Method = "lora",
    precisions: tuple[Precision, ...] = ("float32",),
    contexts: tuple[int, ...] = (256, 2048),
    modes: tuple[str, ...] = ("eager", "compiled"),
    divisor: int = 1,
    rounds: int = 3,
) -> None:
    """Time a step with clipping and AdamW, of at least 512 tokens.

    Args:
        precisions: Ours. The peer has the first one's, so INT8 may follow float32.
        modes: The peer's.
        divisor: Keep this part of the layers and of the vocabulary.
    """
    with scratch() as folder:
        path = cut_down(model, divisor, folder)
        for context in contexts:
            _race_steps(model, [Work(path, method, precision) for precision in precisions], context, modes, rounds)


def _race_steps(model: str, works: list[Work], context: int, modes: Sequence[str], rounds: int) -> None:
    batches = text_batches(works[0].model, max(1, 512 // context), context)
    ours = {work.precision: Ours(work, batches) for work in works}
    others = peers(works[0], ours[works[0].precision], unpacked(batches), modes)
    their_turns = {mode: _with_kept_memory(peer.step) for mode, peer in others.items()}
    their_results = [turn(0) for turn in their_turns.values()]
    for precision, trainer in ours.items():
        result = trainer.step(0)
        np.testing.assert_allclose([result] * len(modes), np.array(their_results), rtol=TOLERANCE[precision])

    seconds = fastest_turns({precision: trainer.step for precision, trainer in ours.items()} | their_turns, rounds)
    for work in works:
        name = f"{model.rpartition('/')[2]}, {work.method}, {work.precision}, {context}"
        report(name, {"ours": seconds[work.precision]} | {mode: seconds[mode] for mode in modes})


def _padded(documents: sx.data.Documents, numbers: range, vocab_size: int) -> theirs.Batch:
    """To the longest one's last answer."""
    lengths = documents.input_lengths[numbers]
    inputs = np.zeros((len(numbers), lengths.max()), np.int32)
    targets = np.full_like(inputs, theirs.IGNORED)
    for row, (number, length) in enumerate(zip(numbers, lengths, strict=True)):
        tokens, mask = documents[number]
        assert mask is not None
        tokens = tokens % vocab_size
        inputs[row, :length] = tokens[:length]
        targets[row, :length] = np.where(mask, tokens, theirs.IGNORED)[1 : length + 1]
    return theirs.Batch(inputs, targets)


def epoch(
    model: str = SMALL,
    count: int = 48,
    batch_size: int = 8,
    context: int = 1024,
    modes: tuple[str, ...] = ("eager", "compiled"),
    divisor: int = 1,
    rounds: int = 2,
) -> None:
    """Time an epoch of LoRA on conversations. Ours are packed; the peer's are padded to the longest in each batch.

    Args:
        count: Conversations.
        batch_size: The peer's.
        context: Our one row's tokens, which should hold about as many conversations.
    """
    with scratch() as folder:
        work = Work(cut_down(model, divisor, folder))
        records = conversations(count)
        (folder / "chat.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        documents = sx.data.tokenize(folder / "chat.jsonl", work.model)
        vocab_size = sx.zoo.loading.read_config(work.model).vocab_size

        packed = [
            dataclasses.replace(batch, inputs=batch.inputs % vocab_size, targets=batch.targets % vocab_size)
            for batch in sx.data.batches(documents, context).in_order(1)
        ]
        numbers = [range(first, min(first + batch_size, count)) for first in range(0, count, batch_size)]
        padded = [_padded(documents, own, vocab_size) for own in numbers]
        their_targets = sum((batch.targets != theirs.IGNORED).sum() for batch in padded)
        if sum(np.asarray(batch.num_targets) for batch in packed) != their_targets:
            raise AssertionError("the two sides have different targets")
        ours = Ours(work, packed)
        others = peers(work, ours, padded, modes)

    def epoch_of(trainer: Ours | Theirs, steps: int) -> Turn:
        return lambda _: [trainer.step(number) for number in range(steps)]

    turns = {"ours": epoch_of(ours, len(packed))}
    turns |= {mode: _with_kept_memory(epoch_of(peer, len(padded))) for mode, peer in others.items()}
    for turn in turns.values():
        turn(0)
    sizes = (sum(batch.inputs.size for batch in batches) for batches in (packed, padded))
    note = "{:,} tokens, {:,} packed, {:,} padded".format(documents.input_lengths.sum(), *sizes)
    report(f"{model.rpartition('/')[2]}, an epoch of {count} conversations", fastest_turns(turns, rounds), note)


def held_out_loss(model: str = SMALL, steps: int = 20, held_out: int = 4) -> None:
    """Train our adapters over INT8 weights and PEFT's over float32 ones, and score each on `held_out` more batches."""
    work = Work(sx.zoo.hub.locate(model), precision="int8")
    batches = text_batches(work.model, 2, 256)
    scored = range(len(batches) - held_out, len(batches))
    ours = Ours(work, batches)
    (peer,) = peers(work, ours, unpacked(batches), ["eager"]).values()

    def show(moment: str) -> None:
        own, other = (np.mean([trainer.loss(number) for number in scored]) for trainer in (ours, peer))
        print(f"{moment}: ours {own:.4f}, PEFT {other:.4f}, {own / other - 1:+.2%}", flush=True)

    with keeping_freed_memory():
        show("Before")
        for number in range(steps):
            ours.step(number)
            peer.step(number)
        show(f"After {steps} steps")
