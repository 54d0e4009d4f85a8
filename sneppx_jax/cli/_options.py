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


def parse(target: Any, arguments: Sequence[str], prog: str, default: object = tyro.MISSING_NONPROP) -> Any:
    """`tyro.cli` for a dataclass, raising ValueError where it would draw a box and exit."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as box:
            return tyro.cli(target, args=arguments, prog=prog, default=default)
    except SystemExit as stop:
        if not stop.code:
            raise
        raise ValueError(_one_line(box.getvalue(), prog)) from None


def _one_line(box: str, prog: str) -> str:
    """Tyro's message without its colours, its frame and its help."""
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", box)
    lines = [line.strip("│ ") for line in uncoloured.splitlines()]
    message = " ".join(line for line in lines if "──" not in line and "For full helptext" not in line)
    padding = rf"^Error parsing [\w.]+: | (Argument helptext:.*|{prog} --help)$"
    return re.sub(padding, "", " ".join(message.split()))


def call(command: Callable[..., None], arguments: Sequence[str]) -> None:
    """Run a function that is named after its command, with its parameters as the options."""

    @functools.wraps(command)
    def bind(*args: Any, **kwargs: Any) -> Callable[[], None]:
        return functools.partial(command, *args, **kwargs)

    parse(bind, arguments, f"sneppx {command.__name__}")()


def folder_option(arguments: Sequence[str], default: Path) -> Path:
    """The value of --out, which must be known before the other options, since it has their defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", type=Path, nargs="?", default=default, const=default)
    return parser.parse_known_args(arguments)[0].out
