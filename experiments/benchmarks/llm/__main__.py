"""The command, and the race of each of our precisions against the peers that are about as exact."""

import statistics
import time
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import tyro

from experiments.benchmarks import isa as instruction_sets
from experiments.benchmarks.llm import works
from experiments.benchmarks.llm.bandwidth import read_bandwidth
from experiments.benchmarks.llm.contender import Contender, Peer, engine_class
from experiments.benchmarks.llm.engine import Settings, Source
from experiments.benchmarks.llm.ours import Ours
from experiments.benchmarks.llm.works import Work
from sneppx_kernels.runtime import target

Precision = Literal["int8", "int4", "bfloat16", "float32"]
WorkName = Literal["prefill-512", "prefill-2048", "decode", "decode-4096", "decode-16"]
Rivals = Mapping[Contender, Sequence[Contender]]
"""For each of our precisions, the peers that it is compared with."""

INTEGERS = ("int8", "int4")
FLOAT_WORKS = ("prefill-512", "prefill-2048", "decode")

WITHIN_REACH = 1.3
"""After the first round, a peer stays in the race if it took at most this multiple of the fastest peer's time."""


def _everyone(rivals: Rivals) -> list[Contender]:
    return list(dict.fromkeys(contender for ours, peers in rivals.items() for contender in (ours, *peers)))


def race(work: Work, rivals: Rivals, rounds: int, our_settings: Settings) -> dict[Contender, list[float]]:
    """Each contender's seconds in each round that it ran. They take turns, since a host's speed drifts."""
    timers = {}
    for contender in _everyone(rivals):
        settings = our_settings if contender in rivals else contender.best_settings(work)
        timers[contender] = contender.engine.timer(work, settings)
    seconds: dict[Contender, list[float]] = {contender: [] for contender in timers}

    def one_round(contenders: Sequence[Contender]) -> None:
        for contender in contenders:
            time.sleep(0.05)  # The previous contender's threads may still be spinning.
            try:
                seconds[contender].append(timers[contender]())
            except Exception as error:
                error.add_note(f"The contender was {contender.label}.")
                raise

    one_round(list(timers))
    finalists = set(rivals)
    for peers in rivals.values():
        fastest = min((seconds[peer][0] for peer in peers), default=0)
        finalists |= {peer for peer in peers if seconds[peer][0] <= WITHIN_REACH * fastest}
    for _ in range(rounds - 1):
        one_round([contender for contender in timers if contender in finalists])
    return seconds


def _report(work: Work, rivals: Rivals, seconds: Mapping[Contender, list[float]], settings: Settings) -> None:
    rates = {contender: work.timed_tokens / statistics.median(times) for contender, times in seconds.items()}
    bandwidth = read_bandwidth() if work.steps else None
    for ours, peers in rivals.items():
        line = f"{ours.source.stem} {ours.label:<18} {work.name:<12} {rates[ours]:6.0f} tokens/s"
        if peers:
            fastest = max(peers, key=rates.__getitem__)
            line += f", {rates[ours] / rates[fastest]:.2f}x {fastest.label}"
        if bandwidth:
            read = typing.cast(Ours, ours.engine).bytes_a_step(work, settings) * rates[ours] / work.sequences
            line += f", {read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
        print(line)
    others = [f"{peer.label} {rate:.0f}" for peer, rate in rates.items() if peer not in rivals]
    print(f"    peers: {', '.join(others) or 'none'}", flush=True)


def _about_as_exact(model: str, rivals: Rivals) -> Rivals:
    """Print every perplexity, and keep the peers that lose about as much as we do, or less."""
    reference = Contender("transformers", Source(model, "float32")).perplexity

    def lost(contender: Contender) -> float:
        return contender.perplexity / reference - 1

    def counts(peer: Contender, ours: Contender) -> bool:
        """It may lose a tenth more than we do, and one percentage point beyond that."""
        return lost(peer) <= 1.1 * lost(ours) + 0.01

    print(f"{Path(model).name}: perplexity {reference:.3f} in float32")
    for contender in _everyone(rivals):
        print(f"    {contender.label:<24} {contender.perplexity:.3f} ({lost(contender):+.1%})")
    return {ours: [peer for peer in peers if counts(peer, ours)] for ours, peers in rivals.items()}


def _enters(ours: Source, work: WorkName) -> bool:
    if ours.compute_dtype:
        return work.startswith("prefill")
    return ours.precision in INTEGERS or work in FLOAT_WORKS


def _rivals(
    model: str, precisions: Sequence[str], peers: Sequence[Peer], programs: Mapping[str, Path | None]
) -> Rivals:
    """Floats meet the same float. Integers meet those of as many bits or more."""
    made: dict[tuple[str, str], Contender] = {}

    def peer(name: str, precision: str) -> Contender:
        source = Source(model, precision, programs.get(name))
        return made.setdefault((name, precision), Contender(name, source))

    def peers_at(precision: str) -> list[Contender]:
        if precision not in INTEGERS:
            return [peer(name, precision) for name in peers if name == "transformers"]
        wanted = INTEGERS[: INTEGERS.index(precision) + 1]
        names = [name for name in peers if name != "transformers"]
        return [peer(name, own) for name in names for own in engine_class(name).PRECISIONS if own in wanted]

    sources = [Source(model, precision) for precision in precisions]
    if "bfloat16" in precisions:
        sources += [Source(model, own, compute_dtype="bfloat16") for own in precisions if own in INTEGERS]
    return {Contender("ours", source): peers_at(source.precision) for source in sources}


def main(
    isa: instruction_sets.InstructionSet = "host",
    sizes: tuple[str, ...] = ("135M", "360M"),
    precisions: tuple[Precision, ...] | None = None,
    work: tuple[WorkName, ...] = typing.get_args(WorkName),
    peers: tuple[Peer, ...] | None = None,
    ik_llama_cpp: Path | None = None,
    optimum_cli: Path | None = None,
    cache_dtype: str | None = None,
    perplexity: bool = True,
    rounds: int = 3,
) -> None:
    """Print our rate in each work, and its ratio to the fastest peer that is about as exact.

    Args:
        isa: Limits us and every peer.
        precisions: Ours. By default INT8, INT4 and, where the processor multiplies it, bfloat16. With that, the
            integers also run with bfloat16 activations.
        peers: By default all; ik_llama.cpp only if its path is given.
        ik_llama_cpp: The folder of its programs, built for this instruction set.
        optimum_cli: OpenVINO's converter, if it is not on the path. It is needed once for each model.
        cache_dtype: That of our KV cache, if not the default.
        perplexity: Without it, every peer counts as about as exact.
    """
    instruction_sets.limit(isa)
    if not 1 <= rounds < works.MAX_ROUNDS:
        raise SystemExit(f"--rounds must be from 1 to {works.MAX_ROUNDS - 1}")
    if peers is None:
        peers = tuple(name for name in typing.get_args(Peer) if name != "ik_llama.cpp" or ik_llama_cpp)
    if "ik_llama.cpp" in peers and not ik_llama_cpp:
        raise SystemExit("ik_llama.cpp needs --ik-llama-cpp, the folder of its programs")
    usual = (*INTEGERS, "bfloat16") if "+avx512bf16" in target.FEATURES else INTEGERS
    our_settings = {"cache": cache_dtype} if cache_dtype else {}
    print(f"{target.ISA.name} code for {target.CPU}")

    for size in sizes:
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        rivals = _rivals(model, precisions or usual, peers, {"ik_llama.cpp": ik_llama_cpp, "openvino": optimum_cli})
        if perplexity:
            rivals = _about_as_exact(model, rivals)
        for name in work:
            entered = {ours: rivals[ours] for ours in rivals if _enters(ours.source, name)}
            seconds = race(works.WORKS[name], entered, rounds, our_settings)
            _report(works.WORKS[name], entered, seconds, our_settings)


if __name__ == "__main__":
    tyro.cli(main)
