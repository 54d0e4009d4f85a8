"""The `sneppx` command. Each subcommand is a module with a `run(arguments)`, imported only when it is used."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "train a language model on the bytes of a text file",
    "generate": "continue a prompt with a trained run",
}
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sneppx", description="Train and sample SNEPPX models on JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments = sys.argv[1:] if arguments is None else arguments
    command = parser.parse_args(arguments[:1]).command
    try:
        importlib.import_module(f"{__name__}.{command}").run(arguments[1:])
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"sneppx {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
