"""Tune the kernels, run the conformance suite and then the benchmarks, and write it all to a Markdown page.

Each part is a process of its own, and this one never opens the device: a TPU admits one process at a time.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

import psutil
import tyro

from sneppx_kernels.runtime import machine

Part = Literal["tuning", "conformance", "attention", "spmv", "training", "decoding"]
PARTS: tuple[Part, ...] = get_args(Part)

_TESTS = "tests/accelerators/test_"
_ON_A_CARD = "decode.py", "products.py", "cudnn.py::test_on_a_card", "conformance.py"
_ON_A_TPU = "tpu_defaults.py", "conformance.py"
_SUITES = {
    "cuda": ["-k", "not pallas", *(_TESTS + name for name in _ON_A_CARD)],
    "tpu": ["-k", "pallas or splash_values or softcap_in or ragged_values", *(_TESTS + name for name in _ON_A_TPU)],
    "rehearsal": ["-k", "not_the_default", f"{_TESTS}choice.py"],
}


def command(part: Part, seconds: float, platform: str) -> list[str]:
    """A part's arguments to Python. It gets `seconds`, and tuning leaves some of them for a last trial."""
    if part == "tuning":
        return ["-m", "sneppx_jax", "tune", "--seconds", str(max(int(0.6 * seconds), 1))]
    if part == "conformance":
        workers = ["--numprocesses", "auto", "--maxprocesses", "8"] if platform == "cuda" else []
        return ["-m", "pytest", "-q", "--tb=short", "-m", "accelerators", *workers, *_SUITES[platform]]
    rehearse = ["--rehearse"] if platform == "rehearsal" else []
    return ["-m", "experiments.gpu.benchmarks", part, "--seconds", str(seconds), *rehearse]


def run(arguments: list[str], seconds: float, write: Callable[[str], None], **environment: str) -> str:
    """Pass on what Python prints with these arguments. Returns how it ended: "passed", or else why not."""
    with psutil.Popen(
        [sys.executable, "-u", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        is_late = threading.Event()

        def stop() -> None:
            is_late.set()
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout:
                write(line.rstrip("\n"))
            status = process.wait()
        finally:
            timer.cancel()
    if is_late.is_set():
        return f"was stopped after {seconds:.0f} s; raise --minutes"
    return f"FAILED with exit status {status}" if status else "passed"


def main(
    out: Path = Path("runs/gpu.md"), minutes: float = 10, parts: tuple[Part, ...] = PARTS, rehearse: bool = False
) -> int:
    """Check and time the GPU or TPU kernels. The exit status is 1 if a part failed or a result was wrong.

    Args:
        out: The page, which is written as the results come.
        minutes: The time allowed for each part.
        parts: Those to run.
        rehearse: Go through every step with tiny sizes and one test, also on a CPU. The times mean nothing.
    """
    platform = "rehearsal" if rehearse else machine.accelerator()
    if platform is None:
        sys.exit("JAX must see an NVIDIA GPU or a TPU; `sneppx doctor` shows what it has. Or pass --rehearse.")
    seconds = 60 * minutes
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as page:

        def write(line: str) -> None:
            for file in (sys.stdout, page):
                print(line, file=file, flush=True)

        installation = machine.installation()
        write(f"# {'A rehearsal: the times mean nothing' if rehearse else installation['drivers']}")
        write(f"\n{installation['libraries']}.")
        endings = []
        for part in parts:
            is_plain_text = part in ("tuning", "conformance")
            write(f"\n## {part.capitalize()}\n")
            if is_plain_text:
                write("```")
            # Second derivatives take the XLA path, whose float32 products would otherwise be rounded.
            environment = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"} if part == "conformance" else {}
            endings.append(run(command(part, seconds, platform), seconds, write, **environment))
            if is_plain_text:
                write("```")
            write(f"\nThis part {endings[-1]}.")
    return int(any(ending != "passed" for ending in endings))


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
