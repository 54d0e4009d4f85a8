"""`sneppx eval`"""

import contextlib
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, TextIO

import numpy as np
import tyro
from rich.console import Console
from rich.progress import track

import sneppx_jax as sx
from sneppx_jax._settings.training import DataFormat
from sneppx_jax.cli._models import load_model
from sneppx_jax.cli._options import Job, bind


def eval(
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")],
    /,
    data: list[Path],
    context: int | None = None,
    stride: int | None = None,
    scores: Path | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    adapters: str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    data_format: DataFormat | None = None,
    text_field: str | None = None,
    skip_malformed: bool = False,
) -> None:
    """Print a model's perplexity and bits per byte on texts, or on the answers of conversations.

    Args:
        model: A name on the Hugging Face hub, a model's folder, a run's folder, or FILE.py:FUNCTION that returns one.
        data: Files, folders or patterns, as for sneppx train.
        context: Tokens in a window. By default a run's own, and otherwise 2,048 or the model's limit.
        stride: Tokens from one window to the next. By default half the context.
        scores: A new file for a line of JSON on each document, with its tokens and their log-probabilities.
        quantize: Round a pretrained model's weights.
        adapters: LoRA adapters in PEFT's format, by their folder or their name on the hub.
        revision: A branch, tag or commit on the hub.
        chat_template: A Jinja file, or a model whose template to use.
        data_format: For every file, in place of what its suffix says.
        text_field: The field of each JSON record that holds its text.
        skip_malformed: Count the JSON records that cannot be read, and go on.
    """
    from sneppx_jax._core.freed_memory import keep_if_on_cpu

    if scores is not None and scores.exists():
        raise FileExistsError(f"{scores} exists; write the scores to a new file")
    loaded = load_model(model, quantize, revision, adapters)
    keep_if_on_cpu()
    documents = sx.data.tokenize(
        data,
        getattr(loaded, "source", None),
        chat_template=chat_template,
        data_format=data_format,
        text_field=text_field,
        skip_malformed=skip_malformed,
    )
    context = _context_of_run(Path(model)) if context is None else context
    scored = sx.data.score(loaded, documents, context=context, stride=stride)
    console = Console(stderr=True)
    shown = track(scored, "Scoring", len(documents), console=console, transient=True, disable=not console.is_terminal)
    with contextlib.nullcontext() if scores is None else scores.open("x") as file:
        count, nats = _totals(shown, file)
    if count == 0:
        raise ValueError("the data has no token to score: each document needs at least two ids")

    print(f"tokens         {count:,}")
    print(f"loss           {nats / count:.4f}")
    with np.errstate(over="ignore"):
        print(f"perplexity     {np.exp(nats / count):.4f}")
    if num_bytes := documents.num_bytes:
        print(f"bits per byte  {nats / math.log(2) / num_bytes:.4f}")


def _context_of_run(path: Path) -> int | None:
    from sneppx_jax.train.folder import RunFolder

    config = RunFolder(path).stored_config() if path.is_dir() else None
    return None if config is None else config.context


def _totals(scored: Iterable["sx.data.Scored"], file: TextIO | None) -> tuple[int, float]:
    """The number of tokens and their cross entropy in nats."""
    count = 0
    nats = 0.0
    for tokens, log_probs in scored:
        count += len(tokens)
        nats -= float(log_probs.sum(dtype=np.float64))
        if file is not None:
            record = {"tokens": tokens.tolist(), "log_probs": log_probs.astype(np.float64).round(6).tolist()}
            print(json.dumps(record), file=file)
    return count, nats


def parse(arguments: Sequence[str]) -> Job:
    return bind(eval, arguments)
