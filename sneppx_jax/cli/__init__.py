"""The `sneppx` command. Each subcommand is a module with a `run(arguments)`, imported only when it is used."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "train a language model on the bytes of a text file",
    "sweep": "train many seeds and hyperparameters at once and rank them",
    "generate": "continue a prompt with a trained run",
    "pagerank": "print the top nodes of the graph in a file",
    "spmv": "time each sparse kernel on the matrix in a file",
    "doctor": "show versions, devices and each kernel's backend, and check the kernels here",
}
INTERRUPTED = 130


def printable(value: object) -> str:
    """One line of plain text, in which whatever a terminal would act on is escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sneppx", description="SNEPPX models and sparse matrices on JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments = sys.argv[1:] if arguments is None else arguments
    command = parser.parse_args(arguments[:1]).command
    try:
        importlib.import_module(f"{__name__}.{command}").run(arguments[1:])
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        print(f"sneppx {command}: {printable(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
