"""The model that a command's MODEL argument names."""

import contextlib
import difflib
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import sneppx_jax as sx


def _own_model(file: Path, function: str) -> "sx.lm.LanguageModel":
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist; give a model of your own as FILE.py:FUNCTION")
    make = runpy.run_path(str(file)).get(function)
    if not callable(make):
        raise ValueError(f"{file} has no function {function}; name the one that returns the model")
    model = make()
    try:
        sx.lm.protocol.check_model(model)
    except TypeError as error:
        raise ValueError(f"{file}:{function}: {error}") from None
    return model


@contextlib.contextmanager
def _suggesting_run(folder: Path) -> Iterator[None]:
    """A mistyped run, such as runs/frist, looks like a name on the hub, whose error would blame the network."""
    try:
        yield
    except OSError as error:
        runs = [file.parent.name for file in folder.parent.glob("*/run.json")]
        similar = difflib.get_close_matches(folder.name, runs, n=1)
        if folder.exists() or not similar:
            raise
        raise FileNotFoundError(f"{folder} does not exist; did you mean {folder.with_name(similar[0])}?") from error


def load_model(
    name: str, quantize: Literal["int8", "int4"] | None, revision: str | None, adapters: str | None = None
) -> "sx.lm.LanguageModel":
    """From a name on the hub, a model's folder, a run's folder or FILE.py:FUNCTION."""
    folder = Path(name)
    file, _, function = name.rpartition(":")
    is_own = file.endswith(".py") and not folder.is_dir()
    has_config = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    if not is_own and (has_config or not folder.is_dir()):
        with _suggesting_run(folder):
            return sx.zoo.load(name, quantize=quantize, revision=revision, adapters=adapters)
    if not is_own and not (folder / "run.json").exists():
        raise ValueError(f"{name} has no run.json and no config.json, so it is neither a run nor a model")
    if adapters is not None:
        raise ValueError("--adapters needs the pretrained model that they were trained on, by its folder or its name")

    model = _own_model(Path(file), function) if is_own else sx.train.load_model(folder)
    if not quantize:
        return model
    if not hasattr(model, "quantized"):
        raise ValueError("--quantize needs a pretrained or fine-tuned model")
    return model.quantized(quantize)
