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
from types import FrameType

import jax
from flax import nnx

ModulePath = tuple[str, ...]
Method = Callable[..., object]

_wrapping_lock = threading.RLock()
_running: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("running")
"""The modules whose methods are running, the innermost last. In other threads it is unset."""

_naming_modules = jax.make_user_context(False)
"""Part of `jax.jit`'s cache key, so that a function which was traced without the paths is traced again."""


def module_bases() -> tuple[type, ...]:
    equinox = sys.modules.get("equinox")
    return (nnx.Module,) if equinox is None else (nnx.Module, equinox.Module)


@contextlib.contextmanager
def module_scopes() -> Iterator[None]:
    """Run each method of a module under a `jax.named_scope` of its path in the module that calls it."""
    with _wrapping_lock, _naming_modules(True), contextlib.ExitStack() as restore:
        token = _running.set(())
        restore.callback(_running.reset, token)
        for cls in _module_classes():
            for name, method in _methods(cls).items():
                restore.callback(setattr, cls, name, method)
                setattr(cls, name, _scoped(method))
        yield


def _module_classes() -> set[type]:
    """Every class of module but Equinox's own wrappers, such as the one that `filter_jit` returns."""
    classes = set()
    parents = list(module_bases())
    while parents:
        children: list[type] = parents.pop().__subclasses__()
        classes.update(children)
        parents.extend(children)
    return {cls for cls in classes if not cls.__module__.startswith("equinox._")}


def _methods(cls: type) -> dict[str, Method]:
    """The plain and the jitted methods that a class defines, of the special ones only `__call__`."""
    methods = {}
    for name, member in vars(cls).items():
        is_special = name.startswith("__") and name != "__call__"
        takes_self = hasattr(member, "__get__") and not isinstance(member, type | staticmethod)
        if callable(member) and takes_self and not is_special:
            methods[name] = member
    return methods


def _scoped(method: Method) -> Method:
    @functools.wraps(method, updated=())
    def scoped(self: object, /, *args: object, **kwargs: object) -> object:
        bound = method.__get__(self, type(self))
        running = _running.get(None)
        if running is None:
            return bound(*args, **kwargs)
        caller = running[-1] if running else None
        path = _path(self, caller)
        with contextlib.ExitStack() as stack:
            token = _running.set((*running, self))
            stack.callback(_running.reset, token)
            if path:
                stack.enter_context(jax.named_scope("/".join(path)))
            return bound(*args, **kwargs)

    return scoped


def _path(module: object, caller: object | None) -> ModulePath:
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
    same_type = [path for path, member in _members(caller) if type(member) is type(module)]
    return same_type[0] if len(same_type) == 1 else (type(module).__name__,)


def _members(root: object) -> Iterator[tuple[ModulePath, object]]:
    """`root` and what it holds, breadth first."""
    bases = module_bases()
    queue: collections.deque[tuple[ModulePath, object]] = collections.deque([((), root)])
    seen = set()
    while queue:
        path, node = queue.popleft()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        for name, child in _children(node, bases).items():
            queue.append(((*path, str(name)), child))


def _children(node: object, bases: tuple[type, ...]) -> dict:
    if isinstance(node, bases):
        return vars(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _modules_of_calling_functions() -> Iterator[object]:
    """The modules that the functions on the stack name, up to the nearest wrapped method or the start of the trace."""
    bases = module_bases()
    frame = inspect.currentframe()
    while frame and _is_ours(frame):
        frame = frame.f_back
    while frame and not _is_ours(frame):
        named_globals = [frame.f_globals.get(name) for name in frame.f_code.co_names]
        for value in (*frame.f_locals.values(), *named_globals):
            if isinstance(value, bases):
                yield value
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__
