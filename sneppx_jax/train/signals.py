"""Hold back the signals that would end a run, until it has saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

# A scheduler or a container sends the first, a closed terminal the second, and Slurm or LSF warns with the rest.
_NAMES = ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def deferred(enabled: bool = True) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the first signal that came, or 0. The block ends with it, if it has not yet.

    A second Ctrl-C does not wait. A signal that the program ignores, as under `nohup`, or handles is left to it.
    """
    received: list[int] = []

    def hold_back(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {}
    if enabled and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous[number] = signal.signal(number, hold_back)
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        end_with(received[0])


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """JAX's distributed service takes SIGTERM for itself, unknown to Python, and the process then ignores it."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def end_with(number: int) -> NoReturn:
    """Unwind as Ctrl-C does or, for another signal, exit with the status that a shell would report."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
