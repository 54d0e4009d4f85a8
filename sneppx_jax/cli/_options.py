"""What the commands share: options whose mistakes take one line."""

import argparse
import contextlib
import functools
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tyro

Job = Callable[[], None]
"""A command with its options."""


class _Refused(ValueError):
    """The options could be read, but a config does not accept their values."""


def read(target: Any, arguments: Sequence[str], prog: str, default: object = tyro.MISSING_NONPROP) -> Any:
    """`tyro.cli`, raising ValueError where it would draw a box and exit."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as box:
            return tyro.cli(target, args=arguments, prog=prog, default=default)
    except SystemExit as stop:
        if not stop.code:
            raise
    message = _one_line(box.getvalue(), prog)
    if from_config := re.fullmatch(r"Error parsing [\w.]+: (.*)", message):
        raise _Refused(from_config[1])
    raise ValueError(message)


def _one_line(box: str, prog: str) -> str:
    """Tyro's message without its colours, its frame and its help."""
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", box)
    lines = [line.strip("│ ") for line in uncoloured.splitlines()]
    message = " ".join(line for line in lines if "──" not in line and "For full helptext" not in line)
    return re.sub(rf" (Argument helptext:.*|{prog} --help)$", "", " ".join(message.split()))


def check_usage(target: Any, arguments: Sequence[str], prog: str, default: object) -> None:
    """Answer --help, and refuse options that cannot be read. Whether their values fit a folder's is known later."""
    with contextlib.suppress(_Refused):
        read(target, arguments, prog, default)


def bind(command: Callable[..., None], arguments: Sequence[str]) -> Job:
    """For a function that is named after its command, and whose parameters are the options."""

    @functools.wraps(command)
    def with_options(*args: Any, **kwargs: Any) -> Job:
        return functools.partial(command, *args, **kwargs)

    return read(with_options, arguments, f"sneppx {command.__name__}")


def folder_option(arguments: Sequence[str], default: Path) -> Path:
    """The value of --out, which must be known before the other options, since it has their defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", type=Path, nargs="?", default=default, const=default)
    return parser.parse_known_args(arguments)[0].out
