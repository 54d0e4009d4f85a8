"""What the commands share: options whose mistakes take one line, and a Ctrl-C that waits for a save."""

import contextlib
import functools
import io
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tyro


def parse(target: Any, arguments: Sequence[str], prog: str) -> Any:
    """`tyro.cli` for a dataclass, raising ValueError where it would draw a box and exit."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as box:
            return tyro.cli(target, args=arguments, prog=prog)
    except SystemExit as stop:
        if not stop.code:
            raise
        lines = [line.strip("│ ") for line in re.sub(r"\x1b\[[0-9;]*m", "", box.getvalue()).splitlines()]
        message = " ".join(line for line in lines if line and "──" not in line and "For full helptext" not in line)
        padding = rf"^Error parsing [\w.]+: | (Argument helptext:.*|{prog} --help)$"
        raise ValueError(re.sub(padding, "", " ".join(message.split()))) from None


def call(command: Callable[..., None], arguments: Sequence[str]) -> None:
    """Run a function that is named after its command, with its parameters as the options."""

    @functools.wraps(command)
    def bind(*args: Any, **kwargs: Any) -> Callable[[], None]:
        return functools.partial(command, *args, **kwargs)

    parse(bind, arguments, f"sneppx {command.__name__}")()


@contextlib.contextmanager
def patient_interrupt() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether Ctrl-C was pressed. A second one does not wait."""
    interrupted = threading.Event()

    def finish_soon(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # It unwinds, so the terminal gets its cursor back.

    previous = signal.signal(signal.SIGINT, finish_soon)
    try:
        yield interrupted.is_set
    finally:
        signal.signal(signal.SIGINT, previous)
