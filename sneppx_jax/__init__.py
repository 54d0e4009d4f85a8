"""A functional research framework on JAX. Use it as `import sneppx_jax as sx`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sneppx_jax import (  # noqa: F401
        arc,
        autodiff,
        data,
        devices,
        fm,
        graph,
        hss,
        layers,
        lm,
        model,
        npe,
        ops,
        optim,
        parallel,
        photonic,
        quant,
        ser,
        sparse,
        tensor,
        train,
        zoo,
    )
    from sneppx_jax.rewrite.accelerate import accelerate  # noqa: F401

__version__ = "0.1.0"

_INTERNAL = "cli", "rewrite"
__all__ = [part.name for part in pkgutil.iter_modules(__path__) if part.name[0] != "_" and part.name not in _INTERNAL]


def __getattr__(name: str) -> object:
    """Import each part on first use, so that a program pays only for the libraries it needs."""
    if name == "accelerate":
        return importlib.import_module(f"{__name__}.rewrite.accelerate").accelerate
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return ["__version__", "accelerate", *__all__]
