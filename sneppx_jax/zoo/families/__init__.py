"""One module for each family of models. It is named after its `model_type` and has a `FAMILY`, and so it is found."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sneppx_jax._core.checks import check_choice
from sneppx_jax.zoo.architecture import Architecture

Json = dict[str, Any]

Config = TypeVar("Config")
"""`LLMConfig`, or a family's extension of it."""


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Config]):
    """All that the zoo knows about one `model_type`."""

    class_name: str
    """Transformers' class, which `config.json` names under "architectures"."""
    defaults: Mapping[str, object]
    """The config's fields that apply, beyond the sizes and the rope, with Transformers' value for an absent one."""
    describe: Callable[[Config], Architecture]
    """The layers, with their weights' names in a checkpoint."""
    config_class: type[Config] | None = None
    """A dataclass that extends `LLMConfig`, for a family that has fields of its own."""
    check: Callable[[Config], None] = lambda config: None
    """Raises for values that only this family has rules for."""
    read: Callable[[Json], Json] = lambda data: {}
    """The fields that do not stand in `config.json` as they are. It gets that file, with the defaults filled in."""
    write: Callable[[Config], Json] = lambda config: {}
    """The inverse of `read`."""
    tokenizer_class: str = "TokenizersBackend"
    """The class that Transformers takes for a folder that declares none. The default takes tokenizer.json as it is."""
    trusts_declared_tokenizer: bool = True
    """False where Transformers takes that class whatever the folder declares."""


@functools.cache
def model_types() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def find(model_type: str) -> Family:
    check_choice(model_types(), model_type=model_type)
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
