"""A process that holds the device and a `Bench`, and that may crash or hang without harm to its parent."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

import psutil

from sneppx_jax._tuning.bench import Bench
from sneppx_kernels.runtime.trials import Outcome

Reply = TypeVar("Reply")

_ENVIRONMENT = {
    # The parent may have taken most of a GPU's memory already.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "SNEPPX_PREFER": "",
    # One chip by itself. On a slice of many hosts, the child would otherwise wait for the others.
    "TPU_VISIBLE_CHIPS": "0",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
}
_SECONDS_TO_EXIT = 10


class Failure(Exception):
    """The child raised, died or did not answer in time."""

    def __init__(self, outcome: Outcome, detail: str, is_bad_input: bool = False) -> None:
        super().__init__(outcome, detail, is_bad_input)
        self.outcome = outcome
        self.detail = detail
        self.is_bad_input = is_bad_input


class Child:
    def __init__(self, platform: str) -> None:
        # With the platform named, a device that is taken is an error, and JAX does not go on with the CPU alone.
        platforms = ",".join(dict.fromkeys([platform, "cpu"]))
        environment = os.environ | _ENVIRONMENT | {"JAX_PLATFORMS": platforms, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve({theirs.fileno()})"],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._is_busy = False

    def ask(self, method: Callable[..., Reply], *args: object, limit: float | None) -> Reply:
        """Call a method of the child's bench, and wait up to `limit` seconds for its result."""
        self._is_busy = True
        try:
            self._connection.send((method, args))
            if not self._connection.poll(limit):
                raise Failure("hung", f"no answer to `{method.__name__}` in {limit:g} s")
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise Failure("crashed", self._last_words()) from None
        self._is_busy = False
        if isinstance(reply, Failure):
            raise reply
        return reply

    def _last_words(self) -> str:
        status = self._end(_SECONDS_TO_EXIT)
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([str(cause), *last_lines])[:300]

    def close(self) -> None:
        """The device is free when this returns."""
        self._connection.close()
        self._end(0 if self._is_busy else _SECONDS_TO_EXIT)
        self._log.close()

    def _end(self, grace: float) -> int:
        """Kill the child unless it exits within `grace` seconds. Returns its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        return self._process.wait()


def serve(descriptor: int) -> None:
    """The child's side."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    bench = Bench()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                reply = method(bench, *args)
            except Exception as error:  # A compiler or a driver may raise anything.
                first_line = f"{type(error).__name__}: {error}".splitlines()[0]
                reply = Failure("crashed", first_line[:300], isinstance(error, ValueError | OSError))
            connection.send(reply)


def _end_with_parent() -> None:
    """A kernel that hangs must not keep the device after its parent is killed."""
    psutil.Process(os.getppid()).wait()
    os._exit(1)
