"""`sneppx generate`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro

import sneppx_jax as sx
from sneppx_jax._checks import check_range
from sneppx_jax._text import harmless
from sneppx_jax.cli._options import call

DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
"""For a pretrained model that has no settings of its own."""


def _load(
    name: str, quantize: Literal["int8", "int4"] | None, revision: str | None
) -> "sx.zoo.Decoder | sx.model.Sneppx":
    folder = Path(name)
    if not folder.is_dir() or (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        return sx.zoo.load(name, quantize=quantize, revision=revision)
    if not (folder / "run.json").exists():
        raise ValueError(f"{name} has no run.json and no config.json, so it is neither a run nor a model")
    model = sx.train.load_model(folder)
    if not quantize:
        return model
    if not isinstance(model, sx.zoo.Decoder):
        raise ValueError("--quantize needs a pretrained or fine-tuned model")
    return model.quantized(quantize)


def generate(
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")],
    prompt: Annotated[str, tyro.conf.arg(metavar="PROMPT")],
    /,
    length: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    quantize: Literal["int8", "int4"] | None = None,
    top_p: float | None = None,
    chat: bool = True,
    generation_config: bool = True,
    revision: str | None = None,
) -> None:
    """Answer or continue a prompt with a pretrained model, or with the model of a training run.

    Args:
        model: A name on the Hugging Face hub, a model's folder or a run's folder.
        prompt: The text. Put -- before one that starts with a dash.
        length: The most tokens to add; for a model of bytes, the bytes. By default the model's own limit, or 400.
        temperature: 0 always takes the likeliest token; 1 samples the model's own distribution. Without settings, 0.7.
        seed: Decides the sample.
        quantize: Round a pretrained model's weights, for speed and memory.
        top_p: Sample among the likeliest tokens that make up this share. For a pretrained model without settings, 0.9.
        chat: Apply a pretrained model's chat template, if it has one.
        generation_config: Apply the settings in a pretrained model's generation_config.json that are not given here.
        revision: A branch, tag or commit on the hub.
    """
    check_range(0, 2**31, length=length or 0, seed=seed)
    loaded = _load(model, quantize, revision)
    given: dict[str, Any] = {"temperature": temperature, "top_p": top_p}
    options = {name: value for name, value in given.items() if value is not None}
    if not isinstance(loaded, sx.zoo.Decoder):
        if length is not None:
            options["length"] = length
        print(sx.model.continue_text(loaded, prompt, seed=seed, **options))
        return
    if not generation_config or not sx.zoo.generation_config.has_decoding_settings(loaded.generation_json):
        options = DEFAULT_SAMPLING | options
    key = jax.random.key(seed)
    pieces = sx.zoo.reply(loaded, prompt, length, chat=chat, generation_config=generation_config, key=key, **options)
    for piece in pieces:
        print(harmless(piece), end="", flush=True)
    print()


def run(arguments: Sequence[str]) -> None:
    call(generate, arguments)
