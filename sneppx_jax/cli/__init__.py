"""The `sneppx` command. Each subcommand is a module whose `parse(arguments)` returns the work to do.

Those modules import JAX only inside that work, so that help and mistyped options are answered at once.
"""

import argparse
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import sneppx_jax as sx
from sneppx_jax._core.text import printable

COMMANDS = {
    "train": "train a language model on texts or conversations, or fine-tune a pretrained one",
    "sweep": "train many seeds and hyperparameters at once and rank them",
    "generate": "answer a prompt or chat, with a pretrained model or a trained run",
    "eval": "print a model's perplexity and bits per byte on your data",
    "export": "write a fine-tuned model for Transformers, or its adapters for PEFT",
    "quantize": "write a model as INT4, calibrated on a text, or as INT8",
    "pagerank": "print the top nodes of the graph in a file",
    "spmv": "time each sparse kernel on the matrix in a file",
    "tune": "check and time the GPU or TPU kernels on this device, and keep the winners",
    "doctor": "show versions, devices and each kernel's backend, and check the kernels here",
}
INTERRUPTED, PIPE_CLOSED = 130, 141  # As a shell reports SIGINT and SIGPIPE.

_FULL_COLLECTION_EVERY = 500
"""Collections of younger objects. At Python's 10, it searches all that imports and compilers have made many times."""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _prompt_interrupt():
            _run(command, rest, owns_process=arguments is None)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return PIPE_CLOSED
    except (ValueError, OSError, FloatingPointError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "Out of memory" not in str(error):  # XLA has no class for that.
            raise
        prefix = f"sneppx {command}" if command in COMMANDS else "sneppx"
        print(f"{prefix}: {printable(error) or 'out of memory'}", file=sys.stderr)
        return 1
    return 0


def _run(command: str, arguments: Sequence[str], owns_process: bool) -> None:
    try:
        if command in COMMANDS:
            job = importlib.import_module(f"{__name__}.{command}").parse(arguments)
            if owns_process:  # Then the settings of Python and JAX are ours too.
                gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_EVERY)
                importlib.import_module(f"{__name__}._programs").keep()
            job()
        elif command in ("-h", "--help", "help"):
            print(_help(), end="")
        elif command == "--version":
            print(f"sneppx-jax {sx.__version__}")
        else:
            raise ValueError(f"{command!r} is not a command; choose from {', '.join(COMMANDS)}")
    finally:
        sys.stdout.flush()


def _help() -> str:
    parser = argparse.ArgumentParser(
        prog="sneppx",
        description="Train, fine-tune and run language models, and rank graphs, on JAX.",
        epilog="sneppx COMMAND --help lists a command's options.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser.format_help()


@contextlib.contextmanager
def _prompt_interrupt() -> Iterator[None]:
    """Ctrl-C ends the process at once, unless a command with work to save takes it over.

    A KeyboardInterrupt would wait for a compilation to end, and JAX's garbage-collector hook can swallow one.
    """
    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if previous is signal.default_int_handler else previous)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
