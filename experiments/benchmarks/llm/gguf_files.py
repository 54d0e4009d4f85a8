"""Write a Llama model of the zoo as GGUF, and let llama.cpp quantise it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from experiments.benchmarks.llm import store
from experiments.benchmarks.llm.engine import Source
from experiments.benchmarks.wide import scripts
from sneppx_jax._core import tensor_files
from sneppx_jax.zoo import LLMConfig, loading
from sneppx_jax.zoo.formats.safetensors_folder import WEIGHTS

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}


@contextlib.contextmanager
def writing(path: Path, architecture: str, config: LLMConfig) -> Iterator[gguf.GGUFWriter]:
    """A file with the model's sizes and no tokenizer, to add tensors to."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.rotary_dim)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_floats(folder: Path, path: Path) -> None:
    config = loading.read_config(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with writing(path, "llama", config) as writer:
        for name, x in tensor_files.read(folder / WEIGHTS).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels together.
                x = x.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(x.shape)
            writer.add_tensor(names.get_name(name, [".weight"]), x.astype(np.float32))


def converted(source: Source) -> Path:
    kind = KINDS[source.precision]

    def write(path: Path) -> None:
        floats = path.with_name("floats.gguf")
        write_floats(loading.locate(source.model), floats)
        scripts.quantize(floats, path, kind)

    return store.kept(f"{source.stem}-{kind}.gguf", write)
