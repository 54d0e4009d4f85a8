"""One run on many processes: joining them, and keeping their decisions the same."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax._settings.hosts import HostOptions
from sneppx_jax.train import signals

_MESSAGE_BYTES = 2048
_GO_ON = b"!"


@dataclass(frozen=True, kw_only=True)
class Hosts(HostOptions):
    """Where this process stands among those that share a run."""

    def connect(self) -> None:
        """Call `jax.distributed.initialize`, before anything else in JAX. Without a coordinator, do nothing.

        Raises:
            ConnectionError: The coordinator cannot be reached, or a process did not come in time.
        """
        check_int(1, connect_timeout=self.connect_timeout)
        if self.coordinator not in (None, "auto"):
            self._connect_to(str(self.coordinator))
        elif self.num_processes is not None or self.process_id is not None:
            raise ValueError("num_processes and process_id need coordinator to be HOST:PORT")
        elif self.coordinator == "auto":
            with signals.keeping_sigterm():
                jax.distributed.initialize(initialization_timeout=self.connect_timeout)

    def _connect_to(self, coordinator: str) -> None:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ValueError(f"coordinator must be HOST:PORT or auto, got {coordinator!r}")
        if self.num_processes is None or self.process_id is None:
            raise ValueError("coordinator needs both num_processes and process_id")
        check_int(1, num_processes=self.num_processes)
        check_range(0, self.num_processes, process_id=self.process_id)

        # JAX aborts the interpreter when a process is missing, so the processes first meet by themselves.
        is_loopback = host == "localhost" or host.startswith("127.")
        if self.process_id == 0:
            interface = host if is_loopback else ""
            _await_others((interface, int(port)), self.num_processes, self.connect_timeout)
        else:
            _report((host, int(port)), _name(self.process_id, self.num_processes), self.connect_timeout)
        with signals.keeping_sigterm():
            jax.distributed.initialize(
                coordinator,
                self.num_processes,
                self.process_id,
                initialization_timeout=self.connect_timeout,
                coordinator_bind_address=coordinator if is_loopback else None,
            )


def _name(process_id: int, num_processes: int) -> str:
    return f"{process_id} of {num_processes}"


def _await_others(address: tuple[str, int], num_processes: int, timeout: int) -> None:
    """As process 0, wait until every other has sent its name, and then tell them all to go on."""
    missing = {_name(process_id, num_processes).encode() for process_id in range(1, num_processes)}
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as connections, socket.create_server(address, backlog=num_processes) as server:
        peers = []
        while missing and (seconds_left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(OSError):
                server.settimeout(seconds_left)
                peer, _ = server.accept()
                connections.enter_context(peer)
                peer.settimeout(min(seconds_left, 5))
                name = peer.recv(64)
                if name in missing:
                    missing.remove(name)
                    peers.append(peer)
        if missing:
            raise ConnectionError(
                f"process {min(missing).decode()} did not reach the coordinator in {timeout} s; "
                "check its options, or raise connect_timeout"
            )
        server.close()  # The port must be free before anyone asks for JAX's service there.
        for peer in peers:
            peer.sendall(_GO_ON)


def _report(address: tuple[str, int], name: str, timeout: int) -> None:
    """Send this process's name to process 0, and wait for its word."""
    deadline = time.monotonic() + timeout
    cause = ""
    while (seconds_left := deadline - time.monotonic()) > 0:
        try:
            with socket.create_connection(address, seconds_left) as connection:
                connection.sendall(name.encode())
                if connection.recv(1) == _GO_ON:
                    return
                cause = "it did not meet every process once"
        except OSError as error:
            cause = error.strerror or str(error)
        time.sleep(0.2)
    host, port = address
    raise ConnectionError(
        f"process {name} could not join the coordinator at {host}:{port} in {timeout} s ({cause}); "
        "check that process 0 runs there, or raise connect_timeout"
    )


def is_first() -> bool:
    """Only this process writes the text files and the plot."""
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """The maximum of each value over the processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def open_channels() -> None:
    """Call it before long work. On CPUs, the first exchange waits only 30 s for a process; later ones wait longer."""
    _exchange("")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for every process to end the block. If one is refused there, all raise, and none waits for it in vain."""
    try:
        yield
    except (ValueError, OSError) as error:
        _exchange(str(error) or repr(error))
        raise
    for index, message in enumerate(_exchange("")):
        if message:
            raise ValueError(f"process {index}: {message}")


def _exchange(message: str) -> list[str]:
    """Every process's message, in their order."""
    if jax.process_count() == 1:
        return [message]
    padded = os.fsencode(message)[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in rows]
