"""`sneppx quantize`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

import sneppx_jax as sx
from sneppx_jax._core.value_checks import check_int, check_range
from sneppx_jax.cli._options import Job, bind


def quantize(
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")],
    out: Annotated[Path, tyro.conf.arg(metavar="OUT")],
    /,
    precision: Literal["int4", "int8"] = "int4",
    data: tuple[Path, ...] = (),
    calibrate: bool = True,
    num_tokens: int = 32_768,
    seed: int = 0,
    revision: str | None = None,
) -> None:
    """Write a pretrained model with integer weights, to a folder that every other command takes.

    Args:
        model: A name on the Hugging Face hub, a model's folder or a GGUF file.
        out: A new or empty folder.
        precision: The embedding and the head are INT8 in both.
        data: Texts or conversations like those that the model will meet. Without any, it writes all its own.
        calibrate: Fit INT4's rounding errors to cancel, which takes minutes. Otherwise round to the nearest.
        num_tokens: How many to calibrate on. The time grows in proportion.
        seed: Decides what the model writes.
        revision: A branch, tag or commit on the hub.
    """
    import jax

    from sneppx_jax._core.freed_memory import keep_if_on_cpu
    from sneppx_jax.zoo.saving import check_is_new

    check_is_new(out.expanduser())
    check_int(1, num_tokens=num_tokens)
    check_range(0, 2**31, seed=seed)
    if precision == "int4" and calibrate:
        text = None
        if data:
            documents = sx.data.tokenize(data, sx.zoo.Tokenizer(model, revision=revision))
            text = documents.stream(segments=False).tokens
        original = sx.zoo.load(model, revision=revision)
        keep_if_on_cpu()
        result = sx.zoo.calibrate(original, text, num_tokens=num_tokens, key=jax.random.key(seed), progress=True)
    elif data:
        raise ValueError("--data is for calibration, which applies only to INT4")
    else:
        result = sx.zoo.load(model, quantize=precision, revision=revision)
    sx.zoo.save(result, out, quantized=True)
    print(f"Wrote {result.nbytes / 1e6:,.0f} MB of weights to {out}.")


def parse(arguments: Sequence[str]) -> Job:
    return bind(quantize, arguments)
