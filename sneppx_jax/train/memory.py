"""Models with a memory, such as SNEPPX's with ARC or FM: it learns once a step, from what the whole batch showed."""

from __future__ import annotations

from typing import Protocol, Self, runtime_checkable

from jaxtyping import PRNGKeyArray, PyTree


@runtime_checkable
class HasMemory(Protocol):
    memory: PyTree

    def init_memory(self) -> PyTree: ...

    def with_memory(self, memory: PyTree) -> Self: ...

    def remember(self, seen: PyTree, *, key: PRNGKeyArray | None = None) -> PyTree: ...


def split_memory(model: PyTree) -> tuple[PyTree, PyTree]:
    """A model without its memory, and that memory, which for most models is None.

    Args:
        model: Any model.
    """
    if isinstance(model, HasMemory):
        return model.with_memory(None), model.memory
    return model, None


def join_memory(weights: PyTree, memory: PyTree) -> PyTree:
    """The inverse of `split_memory`.

    Args:
        weights: The model without its memory.
        memory: That memory, or None.
    """
    return weights if memory is None else weights.with_memory(memory)


def with_initial_memory(model: PyTree) -> PyTree:
    """A model that can have a memory and has none yet gets its first."""
    if isinstance(model, HasMemory) and model.memory is None:
        return model.with_memory(model.init_memory())
    return model


def after_seeing(model: PyTree, seen: PyTree, key: PRNGKeyArray | None) -> PyTree:
    """The memory that follows a step."""
    if not isinstance(model, HasMemory):
        raise TypeError(
            "loss_fn returned a third result, which only a model with a memory can use; put metrics in a dict, "
            "and assign a new state to the model that loss_fn was given"
        )
    return model.remember(seen, key=key)
