"""Turn a call that hands its tokens to a callback into steps that wait for their reader."""

import queue
import threading
from collections.abc import Callable

from experiments.benchmarks.llm.works import Steps, Tokens

OnStep = Callable[[Tokens], bool]
"""Takes a step's tokens, and says whether to stop."""


def steps_of(generate: Callable[[OnStep], object]) -> Steps:
    """`generate` runs in a thread, which is held at each step until the next one is asked for."""
    steps: queue.SimpleQueue[Tokens | None] = queue.SimpleQueue()
    may_go_on = threading.Semaphore(0)
    closed = threading.Event()

    def on_step(tokens: Tokens) -> bool:
        if not closed.is_set():
            steps.put(tokens)
            may_go_on.acquire()
        return closed.is_set()

    def run() -> None:
        try:
            generate(on_step)
        finally:
            steps.put(None)

    thread = threading.Thread(target=run, daemon=True)  # One that is still held must not keep the process alive.
    thread.start()
    try:
        while (tokens := steps.get()) is not None:
            yield tokens
            may_go_on.release()
    finally:
        closed.set()
        may_go_on.release()
        thread.join()
