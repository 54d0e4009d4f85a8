"""Pretrained models. A task that computes takes a tenth of SmolLM2-135M, and one on files a thirtieth or all."""

from pathlib import Path

import jax
import llama_cpp
import numpy as np
import safetensors.numpy
import torch
import transformers

from experiments.benchmarks import speculation
from experiments.benchmarks.fine_tuning import races
from experiments.benchmarks.fine_tuning.data import text_batches
from experiments.benchmarks.fine_tuning.models import cut_down
from experiments.benchmarks.fine_tuning.ours import Ours
from experiments.benchmarks.fine_tuning.work import RANK, SMALL, Work
from experiments.benchmarks.llm import gguf_files, llamacpp
from experiments.benchmarks.llm.engine import CORES, Settings
from experiments.benchmarks.wide import scripts
from experiments.benchmarks.wide.task import Setting, Timings, timed
from sneppx_jax import lm, zoo

DIVISOR = 10


def _tokens(model: Path, rows: int, length: int) -> np.ndarray:
    return np.asarray(text_batches(model, rows, length)[0].inputs)


def _both_models(s: Setting) -> tuple[Path, zoo.Decoder, transformers.PreTrainedModel]:
    path = cut_down(SMALL, DIVISOR, s.folder)
    return path, zoo.load(path, dtype="float32"), scripts.float_model(path)


def model_files(s: Setting) -> tuple[str, Path]:
    """A description of the model for a task on files, and its folder."""
    return s.choose("1 layer", "30 layers"), cut_down(SMALL, s.choose(30, 1), s.folder / "model")


def generate(s: Setting) -> Timings:
    """Greedily and in float32, without speculation."""
    path, model, peer = _both_models(s)
    prompt = _tokens(path, 1, s.size(5, 203))
    count = s.choose(8, 64)

    def ours() -> np.ndarray:
        return np.array(zoo.generate(model, prompt.tolist(), count, temperature=0, stop_tokens=(), speculate=False))

    calls = {"ours": ours, "Transformers": lambda: scripts.continuation(peer, torch.tensor(prompt), count)}
    yield f"{prompt.size:,} tokens and {count} more", timed(calls, tolerance=0)


def speculate(s: Setting) -> Timings:
    """The whole model edits a text, and both sides take their guesses from the prompt."""
    model = zoo.load(SMALL, dtype="float32")
    peer = scripts.float_model(zoo.hub.locate(SMALL))
    request = speculation.PROMPTS["edit: code"] * s.size(1, 1)
    prompt = [zoo.Tokenizer(SMALL).encode_chat([{"role": "user", "content": request}])]
    count = s.choose(16, 96)
    calls = {
        "ours": lambda: np.array(zoo.generate(model, prompt, count, temperature=0, stop_tokens=())),
        "Transformers": lambda: scripts.continuation(peer, torch.tensor(prompt), count, prompt_lookup_num_tokens=10),
    }
    yield f"{len(prompt[0]):,} tokens and {count} more", timed(calls, tolerance=0)


def chat_turn(s: Setting) -> Timings:
    """Two questions in turn after one history, which both sides keep in their KV cache."""
    path, model, peer = _both_models(s)
    history = _tokens(path, 1, s.size(5, 203))
    prompts = [np.append(history, question)[None] for question in _tokens(path, 2, 17)]
    count = 8
    prompt_cache = lm.PromptCache()
    peer_cache = transformers.DynamicCache()

    def ours(prompt: np.ndarray) -> list[list[int]]:
        return zoo.generate(
            model, prompt.tolist(), count, temperature=0, stop_tokens=(), speculate=False, prompt_cache=prompt_cache
        )

    def theirs(prompt: np.ndarray) -> torch.Tensor:
        tokens = scripts.continuation(peer, torch.tensor(prompt), count, cache=peer_cache)
        peer_cache.crop(history.size - peer_cache.get_seq_length())
        return tokens

    calls = {
        "ours": lambda: np.concatenate([ours(prompt) for prompt in prompts]),
        "Transformers": lambda: torch.cat([theirs(prompt) for prompt in prompts]),
    }
    yield f"a history of {history.size:,} tokens", timed(calls, tolerance=0)


def log_probs(s: Setting) -> Timings:
    path, model, peer = _both_models(s)
    tokens = _tokens(path, s.size(1, 1), s.choose(17, 501))
    calls = {
        "ours": lambda: zoo.log_probs(model, tokens).block_until_ready(),
        "Transformers": lambda: scripts.log_probs(peer, torch.tensor(tokens).long()),
    }
    yield "{} x {} tokens".format(*tokens.shape), timed(calls)


def lora(s: Setting) -> Timings:
    """A step with clipping and AdamW, in float32."""
    work = Work(cut_down(SMALL, DIVISOR, s.folder))
    batches = text_batches(work.model, s.size(1, 2), s.choose(17, 251))
    ours = Ours(work, batches)
    (peer,) = races.peers(work, ours, races.unpacked(batches), ["eager"]).values()
    calls = {"ours": lambda: ours.step(0), "PEFT": lambda: peer.step(0)}
    yield "{} x {} tokens".format(*batches[0].inputs.shape), timed(calls)


def load(s: Setting) -> Timings:
    name, path = model_files(s)
    calls = {
        "ours": lambda: jax.block_until_ready(zoo.load(path, dtype="float32")),
        "Transformers": lambda: scripts.float_model(path),
    }
    tokens = _tokens(path, 1, 9)
    ours, theirs = (call() for call in calls.values())
    np.testing.assert_allclose(ours(tokens), theirs(torch.tensor(tokens)).logits.detach(), atol=0.01)
    yield f"{name}, as float32", timed(calls, tolerance=None)


def check_same_weights(ours: Path, theirs: Path) -> None:
    first, second = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (ours, theirs))
    for name, expected in second.items():
        np.testing.assert_allclose(first[name], expected, atol=1e-5, err_msg=name)


def export(s: Setting) -> Timings:
    """From the folders of a model and its adapters to that of the merged model."""
    name, path = model_files(s)
    model = zoo.load(path)
    adapters = zoo.init_lora(model, RANK, jax.random.key(0), targets="all-linear")
    zoo.save_adapters(model.with_lora(jax.tree.map(lambda x: x + 0.01, adapters)), s.folder / "adapters")
    calls = {
        "ours": lambda: zoo.save(zoo.load(path, adapters=s.folder / "adapters"), s.fresh("ours")),
        "PEFT": lambda: scripts.export(path, s.folder / "adapters", s.fresh("theirs")),
    }
    seconds = timed(calls, tolerance=None)
    check_same_weights(s.folder / "ours", s.folder / "theirs")
    yield name, seconds


def check_as_exact(source: Path, ours: Path, theirs: Path) -> None:
    """Two quantised copies have other integers, so compare how far each is from the floats."""
    exact, *copies = (
        jax.tree.leaves(zoo.load(path, dtype="float32", dequantize=True)) for path in (source, ours, theirs)
    )
    our_error, their_error = (
        sum(float(np.square(np.subtract(*pair)).sum()) for pair in zip(copy, exact, strict=True)) for copy in copies
    )
    assert 0 < our_error < 1.1 * their_error, (our_error, their_error)


def quantize(s: Setting) -> Timings:
    """From file to file, without calibration. llama.cpp starts from a GGUF file of floats that is already there."""
    name, path = model_files(s)
    floats = s.folder / "floats.gguf"
    gguf_files.write_floats(path, floats)
    theirs = s.folder / "integers.gguf"
    for precision, kind in gguf_files.KINDS.items():
        calls = {
            "ours": lambda to=precision: zoo.save(zoo.load(path, quantize=to), s.fresh("ours"), quantized=True),
            "llama.cpp": lambda to=kind: scripts.quantize(floats, theirs, to),
        }
        seconds = timed(calls, tolerance=None)
        check_as_exact(path, s.folder / "ours", theirs)
        yield f"{name}, to {precision}", seconds


def gguf(s: Setting) -> Timings:
    """From a Q8_0 file to the logits of a few tokens."""
    name, path = model_files(s)
    file = s.folder / "integers.gguf"
    gguf_files.write_floats(path, s.folder / "floats.gguf")
    scripts.quantize(s.folder / "floats.gguf", file, "Q8_0")
    tokens = _tokens(path, 1, 9)
    settings: Settings = {"threads": CORES, "flash": True, "cache": "F16", "chunk": 512, "unified_cache": False}

    def theirs() -> np.ndarray:
        model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        context = llamacpp.Context(model, 1, 256, settings)
        logits = context.logits(tokens[0].tolist()).copy()
        del context
        llama_cpp.llama_model_free(model)
        return logits

    yield name, timed({"ours": lambda: np.asarray(zoo.load(file)(tokens))[0], "llama.cpp": theirs}, tolerance=0.1)


TASKS = generate, speculate, chat_turn, log_probs, lora, load, export, quantize, gguf
