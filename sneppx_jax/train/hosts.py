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

from sneppx_jax._checks import check_int, check_range
from sneppx_jax.train import signals

_MESSAGE_BYTES = 2048


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """Where this process stands among those that share a run."""

    coordinator: str | None = None
    """HOST:PORT of process 0, or auto under Slurm and on TPU pods. Start the same command on every host."""
    num_processes: int | None = None
    """How many processes share the run."""
    process_id: int | None = None
    """This one's number, from 0."""
    connect_timeout: int = 60
    """Seconds to wait for the others."""

    def connect(self) -> None:
        """Call `jax.distributed.initialize`, before anything else in JAX. Without a coordinator, do nothing.

        Raises:
            ConnectionError: The coordinator cannot be reached, or a process did not come in time.
        """
        check_int(1, connect_timeout=self.connect_timeout)
        count, index, timeout = self.num_processes, self.process_id, self.connect_timeout
        if self.coordinator in (None, "auto"):
            if (count, index) != (None, None):
                raise ValueError("num_processes and process_id need coordinator to be HOST:PORT")
            if self.coordinator:
                with signals.keeping_sigterm():
                    jax.distributed.initialize(initialization_timeout=timeout)
            return
        host, _, port = str(self.coordinator).rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ValueError(f"coordinator must be HOST:PORT or auto, got {self.coordinator!r}")
        if count is None or index is None:
            raise ValueError("coordinator needs both num_processes and process_id")
        check_int(1, num_processes=count)
        check_range(0, count, process_id=index)
        # JAX aborts the interpreter when a process is missing, so the processes first meet by themselves.
        local = host == "localhost" or host.startswith("127.")
        if index == 0:
            _await_others((host if local else "", int(port)), count, timeout)
        else:
            _report((host, int(port)), f"{index} of {count}", timeout)
        bind = self.coordinator if local else None
        with signals.keeping_sigterm():
            jax.distributed.initialize(
                self.coordinator, count, index, initialization_timeout=timeout, coordinator_bind_address=bind
            )


def _await_others(address: tuple[str, int], count: int, timeout: int) -> None:
    missing, deadline = {f"{index} of {count}".encode() for index in range(1, count)}, time.monotonic() + timeout
    with contextlib.ExitStack() as peers, socket.create_server(address, backlog=count) as server:
        met = []
        while missing and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(OSError):
                server.settimeout(left)
                peer = peers.enter_context(server.accept()[0])
                peer.settimeout(min(left, 5))
                if (name := peer.recv(64)) in missing:
                    missing.remove(name)
                    met.append(peer)
        if missing:
            raise ConnectionError(
                f"process {min(missing).decode()} did not reach the coordinator in {timeout} s; "
                "check its options, or raise connect_timeout"
            )
        server.close()  # The port must be free before anyone asks for JAX's service there.
        for peer in met:
            peer.sendall(b"!")


def _report(address: tuple[str, int], name: str, timeout: int) -> None:
    deadline, cause = time.monotonic() + timeout, ""
    while (left := deadline - time.monotonic()) > 0:
        try:
            with socket.create_connection(address, left) as connection:
                connection.sendall(name.encode())
                if connection.recv(1) == b"!":
                    return
                cause = "it did not meet every process once"
        except OSError as error:
            cause = error.strerror or str(error)
        time.sleep(0.2)
    raise ConnectionError(
        f"process {name} could not join the coordinator at {address[0]}:{address[1]} in {timeout} s ({cause}); "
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
    if jax.process_count() == 1:
        return [message]
    padded = os.fsencode(message)[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in rows]
