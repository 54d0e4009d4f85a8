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


def _load(name: str, quantize: Literal["int8", "int4"] | None) -> Any:
    folder = Path(name)
    if not folder.is_dir() or (folder / "config.json").exists():
        return sx.zoo.load(name, quantize=quantize)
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
    length: int = 400,
    temperature: float = 0.7,
    seed: int = 0,
    quantize: Literal["int8", "int4"] | None = None,
    top_p: float = 0.9,
    chat: bool = True,
) -> None:
    """Answer or continue a prompt with a pretrained model, or with the model of a training run.

    Args:
        model: A name on the Hugging Face hub, a model's folder or a run's folder.
        prompt: The text. Put -- before one that starts with a dash.
        length: The most tokens to add; for a model of bytes, the bytes.
        temperature: 0 always takes the likeliest token; 1 samples the model's own distribution.
        seed: Decides the sample.
        quantize: Round a pretrained model's weights, for speed and memory.
        top_p: A pretrained model samples among the likeliest tokens that make up this share.
        chat: Apply a pretrained model's chat template, if it has one.
    """
    check_range(0, 2**31, length=length, seed=seed)
    loaded = _load(model, quantize)
    if not isinstance(loaded, sx.zoo.Decoder):
        print(sx.model.continue_text(loaded, prompt, length=length, temperature=temperature, seed=seed))
        return
    key = jax.random.key(seed)
    for piece in sx.zoo.reply(loaded, prompt, length, chat=chat, temperature=temperature, top_p=top_p, key=key):
        print(harmless(piece), end="", flush=True)
    print()


def run(arguments: Sequence[str]) -> None:
    call(generate, arguments)
