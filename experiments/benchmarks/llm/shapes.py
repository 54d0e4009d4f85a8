"""The shapes of Qwen3.5-0.8B and SmolLM3-3B with random weights, beside llama.cpp's or a fork's benchmark.

    python -m experiments.benchmarks.llm.shapes qwen35 --peer "FOLDER/llama-batched-bench --threads 2"

Each side draws its own weights, so this compares speed alone. The head is INT8 on both, also beside INT4.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.llm import gguf_files
from sneppx_jax import devices, zoo
from sneppx_jax.quant.weights import QuantizedWeights, Weights
from sneppx_jax.zoo.slots import Slot
from sneppx_kernels.quant_matmul.formats import FORMATS
from sneppx_kernels.runtime.host import aligned_zeros


class Lengths(NamedTuple):
    prompt: int
    steps: int


QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
SMOLLM_3 = {
    "model_type": "smollm3",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
SHAPES = {"qwen35": ("qwen35", QWEN_3_5, Lengths(512, 32)), "smollm3": ("llama", SMOLLM_3, Lengths(128, 16))}
"""Each starts with the peer's architecture. As a Llama, SmolLM3 has the same matrices, and the rope in every layer."""
LEAD_IN = 8
WEIGHT_RANGE = 0.03
"""Weights lie within plus or minus this, which keeps the activations finite."""

_GGUF_TYPES = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}


def _random_bytes(shape: tuple[int, ...]) -> np.ndarray:
    """A short run, over and over. No byte is 0 or 128, either of which one format takes for -128."""
    return np.resize(np.random.default_rng(0).choice(np.r_[1:128, 129:256].astype(np.uint8), 100_003), shape)


def _as_loaded(x: np.ndarray) -> jax.Array:
    """In the kind of memory that `zoo.load` uses, which has huge pages."""
    array = aligned_zeros(x.shape, x.dtype)
    array[...] = x
    return jax.device_put(array, may_alias=True)


def our_model(config: zoo.LLMConfig, precision: str) -> zoo.Decoder:
    def make(name: str, slot: Slot) -> Weights:
        format = slot.format(FORMATS[precision])
        if format is None:
            return jnp.asarray(np.full(slot.shape, slot.fill if slot.columns is None else 0.25, jnp.bfloat16))
        values_shape, scales_shape = format.packed_shapes(slot.shape)
        values = _as_loaded(_random_bytes(values_shape))
        scales = _as_loaded(np.full(scales_shape, WEIGHT_RANGE / format.zero_point, jnp.bfloat16))
        return QuantizedWeights(values, scales, (slot.shape[-2], slot.shape[-1]), format)

    return zoo.Decoder(config, make=make)


def _add_delta_net_sizes(writer: gguf.GGUFWriter) -> None:
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(128)
    writer.add_ssm_group_count(16)
    writer.add_ssm_time_step_rank(16)
    writer.add_ssm_inner_size(16 * 128)
    writer.add_full_attention_interval(4)


def _add_random_tensors(writer: gguf.GGUFWriter, architecture: str, config: zoo.LLMConfig, precision: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for tensor, shape in config.architecture.tensor_shapes().items():
        name = names.get_name(tensor.replace("dt_bias", "dt_proj.bias"), [".weight", ".bias"])
        assert name is not None
        if architecture == "qwen35":
            name = name.replace("ffn_norm", "post_attention_norm")
        if len(shape) == 2:
            bits = 8 if name == "token_embd.weight" else FORMATS[precision].bits
            blocks = _random_bytes((shape[0], shape[1] // 32, 2 + 4 * bits))
            blocks[..., :2] = np.array([WEIGHT_RANGE / 2 ** (bits - 1)], np.float16).view(np.uint8)
            writer.add_tensor(name, blocks.reshape(shape[0], -1), raw_dtype=_GGUF_TYPES[bits])
        elif len(shape) == 3:
            writer.add_tensor(name, np.full((shape[0], shape[2]), 0.25, np.float32))
        else:
            writer.add_tensor(name, np.full(shape, -1 if name.endswith("ssm_a") else 1, np.float32))


def write_gguf(architecture: str, config: zoo.LLMConfig, precision: str, path: Path) -> None:
    with gguf_files.writing(path, architecture, config) as writer:
        if architecture == "qwen35":
            _add_delta_net_sizes(writer)
        _add_random_tensors(writer, architecture, config, precision)


def our_rates(model: zoo.Decoder, lengths: Lengths) -> tuple[float, float]:
    """Tokens a second: of a prompt up to the first new token, and of decoding after a short one."""
    prompt = list(range(lengths.prompt))
    start = time.perf_counter()
    zoo.generate(model, [prompt], 1, stop_tokens=(), speculate=False)
    prefill = lengths.prompt / (time.perf_counter() - start)

    steps = zoo.stream(
        model, [prompt[:8]], LEAD_IN + lengths.steps, stop_tokens=(), speculate=False, steps_a_call=LEAD_IN
    )
    times = [time.perf_counter() for _ in steps]
    return prefill, lengths.steps / (times[-1] - times[LEAD_IN - 1])


def peer_rates(command: str, model: Path, lengths: Lengths) -> tuple[float, float]:
    """The program runs each length of prompt in turn, and the first warms it up."""
    options = f"-npp 8,{lengths.prompt},8 -ntg {lengths.steps} -npl 1 --ctx-size {sum(lengths)} --model".split()
    result = subprocess.run([*shlex.split(command), *options, model], cwd=model.parent, capture_output=True, check=True)
    lines = (result.stdout + result.stderr).decode(errors="replace").splitlines()
    header, *_, long, short = ([cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|"))
    return float(long[header.index("S_PP t/s")]), float(short[header.index("S_TG t/s")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--peer", action="append", default=[], help="the program and its options; may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    devices.keep_freed_memory()  # As the commands do.
    architecture, fields, lengths = SHAPES[args.shape]
    config = zoo.config_from_json(json.dumps(fields))
    for precision in ("int8", "int4"):
        model = our_model(config, precision)
        our_rates(model, lengths)  # Compiles.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            write_gguf(architecture, config, precision, file)
            rounds = [
                [our_rates(model, lengths), *(peer_rates(peer, file, lengths) for peer in args.peer)]
                for _ in range(args.rounds)
            ]
        for name, rates in zip(["ours", *args.peer], zip(*rounds, strict=True), strict=True):
            prefill, decoding = map(statistics.median, zip(*rates, strict=True))
            print(f"{precision}  prefill {prefill:6.0f}  decoding {decoding:5.1f}  {name}")


if __name__ == "__main__":
    main()
