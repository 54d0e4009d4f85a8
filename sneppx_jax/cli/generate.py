"""`sneppx generate`"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import tyro

import sneppx_jax as sx
from sneppx_jax._core.value_checks import check_range
from sneppx_jax.cli import _terminal
from sneppx_jax.cli._models import load_model
from sneppx_jax.cli._options import Job, bind

DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
"""For a model with a tokenizer that has no settings of its own."""


def generate(
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")],
    prompt: Annotated[str | None, tyro.conf.arg(metavar="PROMPT")] = None,
    /,
    length: Annotated[int | None, tyro.conf.arg(aliases=["--max-new-tokens"])] = None,
    temperature: float | None = None,
    seed: int = 0,
    quantize: Literal["int8", "int4"] | None = None,
    adapters: str | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    chat: bool = True,
    generation_config: bool = True,
    revision: str | None = None,
    system: str | None = None,
    stop: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    speculate: bool = True,
    draft_model: str | None = None,
) -> None:
    """Answer a prompt, continue it or chat, with a pretrained model, a training run's, or one of your own.

    Args:
        model: A name on the Hugging Face hub, a model's folder, a run's folder, or FILE.py:FUNCTION that returns one.
        prompt: The text. Put -- before one that starts with a dash. Without it, a chat reads a message from each line.
        length: The most tokens to add; for a model of bytes, the bytes. By default the model's own limit, or 400.
        temperature: 0 always takes the likeliest token; 1 samples the model's own distribution. Without settings, 0.7.
        seed: Decides the sample.
        adapters: LoRA adapters in PEFT's format, by their folder or their name on the hub.
        quantize: Round a pretrained model's weights, for speed and memory.
        top_p: Sample among the likeliest tokens that make up this share. With a tokenizer and no settings, 0.9.
        top_k: Sample among this many of the likeliest tokens.
        min_p: Leave out the tokens that are less likely than this share of the likeliest one.
        repetition_penalty: Above 1, tokens that have occurred become less likely.
        no_repeat_ngram_size: No sequence of this many tokens occurs twice.
        chat: Apply the model's chat template, if it has one.
        generation_config: Apply the settings in a pretrained model's generation_config.json that are not given here.
        revision: A branch, tag or commit on the hub.
        system: The system message.
        stop: An answer ends before this text. Give the option once for each.
        speculate: Guess several tokens from the text so far, and check them in one pass. The text stays the same.
        draft_model: A smaller model with the same tokenizer, which makes those guesses instead.
    """
    import jax

    from sneppx_jax._core.freed_memory import keep_if_on_cpu
    from sneppx_jax.cli import _first_use

    check_range(0, 2**31, length=length or 0, seed=seed)
    if not chat and (prompt is None or system is not None):
        raise ValueError("--no-chat continues a text, so it needs a PROMPT and takes no --system")
    load = functools.partial(load_model, model, quantize, revision, adapters)
    _first_use.tune_generation(load)
    loaded = load()
    keep_if_on_cpu()
    settings = {
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
    }
    options: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    options |= {"generation_config": generation_config, "speculate": speculate}
    if draft_model is not None:
        options["draft_model"] = load_model(draft_model, quantize, None)

    has_settings = sx.lm.settings.has_decoding_settings(sx.lm.settings.stated_settings(loaded, generation_config))
    has_tokenizer = getattr(loaded, "source", None) is not None
    if not has_tokenizer:
        if prompt is None or system is not None or stop:
            raise ValueError("a model of bytes only continues a PROMPT; a chat, --system and --stop need a tokenizer")
        if has_settings:
            options.setdefault("temperature", None)
        if length is not None:
            options["length"] = length
        print(sx.model.continue_text(loaded, prompt, seed=seed, **options))
        return

    if not has_settings:
        options = DEFAULT_SAMPLING | options
    options |= {"key": jax.random.key(seed), "max_new_tokens": length, "stop_strings": stop or None}
    if prompt is None:
        _terminal.converse(sx.zoo.Chat(loaded, system=system, **options))
    elif system is None:
        _terminal.show(sx.zoo.reply(loaded, prompt, chat=chat, **options))
    else:
        _terminal.show(sx.zoo.Chat(loaded, system=system, **options).stream(prompt))


def parse(arguments: Sequence[str]) -> Job:
    return bind(generate, arguments)
