"""Put the paths of NNX and Equinox modules into the scopes of what they compute, as Linen does by itself.

Neither library has a hook for this. As in `nnx.tabulate`, their methods are wrapped for the length of one trace.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

Path = tuple[str, ...]

_wrapping = threading.RLock()
_running: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("running")
"""The modules whose methods are running, the innermost last. In other threads it is unset."""

_named = jax.make_user_context(False)
"""Part of `jax.jit`'s cache key, so that a function which was traced without the paths is traced again."""


def module_bases() -> tuple[type, ...]:
    equinox = sys.modules.get("equinox")
    return (nnx.Module,) if equinox is None else (nnx.Module, equinox.Module)


@contextlib.contextmanager
def module_scopes() -> Iterator[None]:
    """Run each method of a module under a `jax.named_scope` of its path in the module that calls it."""
    with _wrapping, _named(True), contextlib.ExitStack() as restore:
        restore.callback(_running.reset, _running.set(()))
        for cls in {cls for base in module_bases() for cls in _subclasses(base)}:
            for name, method in _methods(cls).items():
                restore.callback(setattr, cls, name, method)
                setattr(cls, name, _scoped(method))
        yield


def _subclasses(base: type) -> Iterator[type]:
    """All but Equinox's own wrappers, such as the one that `filter_jit` returns."""
    children: list[type] = base.__subclasses__()
    for cls in children:
        if not cls.__module__.startswith("equinox._"):
            yield cls
        yield from _subclasses(cls)


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    """The plain and the jitted methods that a class defines, of the special ones only `__call__`."""
    return {
        name: member
        for name, member in vars(cls).items()
        if name == "__call__" or not name.startswith("__")
        if callable(member) and hasattr(member, "__get__") and not isinstance(member, type | staticmethod)
    }


def _scoped(method: Any) -> Callable[..., Any]:
    @functools.wraps(method, updated=())
    def scoped(self: object, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(self, type(self))
        running = _running.get(None)
        if running is None:
            return bound(*args, **kwargs)
        path = _path(self, running[-1] if running else None)
        with contextlib.ExitStack() as stack:
            stack.callback(_running.reset, _running.set((*running, self)))
            if path:
                stack.enter_context(jax.named_scope("/".join(path)))
            return bound(*args, **kwargs)

    return scoped


def _path(module: object, caller: object | None) -> Path:
    """Where `module` lies in the module whose method calls it."""
    for path, member in _members(caller):
        if member is module:
            return path

    # A plain function may call a part of a model, and a jitted method calls the parts of a copy of its module.
    for holder in _modules_of_calling_functions():
        for path, member in _members(holder):
            if member is module and path:
                return path
    if caller is None:
        return ()

    # `module` is itself a copy, as under `nnx.scan` or `nnx.remat`.
    alike = [path for path, member in _members(caller) if type(member) is type(module)]
    return alike[0] if len(alike) == 1 else (type(module).__name__,)


def _members(root: object) -> Iterator[tuple[Path, object]]:
    """`root` and what it holds, the nearest first."""
    bases = module_bases()
    queue: collections.deque[tuple[Path, object]] = collections.deque([((), root)])
    seen = set()
    while queue:
        path, node = queue.popleft()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        if isinstance(node, bases):
            node = vars(node)
        elif isinstance(node, list | tuple):
            node = dict(enumerate(node))
        if isinstance(node, dict):
            queue.extend(((*path, str(name)), child) for name, child in node.items())


def _modules_of_calling_functions() -> Iterator[object]:
    """The modules that the functions on the stack name, up to the nearest wrapped method or `offload` itself."""
    frame = inspect.currentframe()
    while frame and frame.f_globals["__package__"] == __package__:
        frame = frame.f_back
    while frame and frame.f_globals.get("__package__") != __package__:
        named_globals = [frame.f_globals.get(name) for name in frame.f_code.co_names]
        yield from (x for x in (*frame.f_locals.values(), *named_globals) if isinstance(x, module_bases()))
        frame = frame.f_back
