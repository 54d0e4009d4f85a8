"""Notice that a traced function has left a tracer in an object that is no pytree, and undo that.

A tracer is useless once its trace has ended. One that is stored as `self.weights` would destroy a model.
"""

import collections
import functools
import gc
import inspect
from collections.abc import Iterable, Iterator
from typing import TypeGuard

import jax
import numpy as np
from flax import nnx

MOST_OBJECTS = 10_000
"""The search ends after this many, the nearest first, so that an object which holds a data set stays cheap."""


class Snapshot:
    """The contents of the lists, dicts, sets and plain objects that a root holds or closes over."""

    def __init__(self, root: object) -> None:
        self._root = root
        found = list(_reachable(root))
        self._contents = [(x, x.copy()) for x in found if _is_container(x)]
        self._tracers = {id(x): x for x in found if isinstance(x, jax.core.Tracer)}

    def finds_new_tracer(self, results: object) -> bool:
        """Whether the root or the results hold a tracer that the root did not hold before."""
        found = _reachable([results, self._root])
        return any(isinstance(x, jax.core.Tracer) and id(x) not in self._tracers for x in found)

    def restore(self) -> None:
        for container, contents in self._contents:
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)


def _is_container(node: object) -> TypeGuard[list | dict | set]:
    """Other subclasses than these may refuse to be copied or changed."""
    return type(node) in (list, dict, set, collections.defaultdict, collections.OrderedDict)


def _reachable(root: object) -> Iterator[object]:
    seen: dict[int, object] = {}
    pending = collections.deque([root])
    while pending and len(seen) < MOST_OBJECTS:
        node = pending.popleft()
        if id(node) not in seen:
            seen[id(node)] = node
            pending.extend(_members(node))
            yield node


def _members(node: object) -> Iterable[object]:
    if isinstance(node, dict):
        return node.values()
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, functools.partial):
        return node.func, node.args, node.keywords
    if inspect.ismethod(node):
        return [node.__self__]
    if inspect.isfunction(node):
        return gc.get_referents(*node.__closure__ or ())  # The values that it closes over.
    if isinstance(node, jax.Array | np.ndarray | nnx.Pytree | nnx.Variable):  # Flax guards its own objects.
        return ()
    is_code = inspect.isroutine(node) or inspect.isclass(node) or inspect.ismodule(node)
    return () if is_code or not hasattr(node, "__dict__") else [vars(node)]
