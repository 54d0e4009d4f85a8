"""llama.cpp as a peer: write a Llama model of the zoo as GGUF, let llama.cpp quantise it, and run it.

Build the library for this processor, since the packaged one runs at half the speed:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import platformdirs

from sneppx_jax._core import tensor_files
from sneppx_jax.zoo import loading
from sneppx_jax.zoo.formats.safetensors_folder import WEIGHTS
from sneppx_kernels.runtime.bridge import CORES

FOLDER = platformdirs.user_cache_path("sneppx-jax-benchmarks")
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def _write_floats(folder: Path, path: Path) -> None:
    c, writer = loading.read_config(folder), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.context)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_freq_base(c.rope_theta)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for name, x in tensor_files.read(folder / WEIGHTS).items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels together.
            x = x.reshape(-1, 2, c.head_dim // 2, c.hidden_size).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), x.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(name: str, kind: str) -> Path:
    """The model's file in "Q8_0" or "Q4_0". It is kept in the user's cache."""
    floats, path = (FOLDER / f"{Path(name).name}-{suffix}.gguf" for suffix in ("F32", kind))
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _write_floats(loading.locate(name), floats)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {floats}")
        floats.unlink()
    return path


class Model:
    def __init__(self, path: Path, *, flash: bool = False, capacity: int = 1024) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = capacity, CORES, CORES
        settings.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def _extend(self, tokens: Sequence[int], *, every: bool = False) -> np.ndarray:
        """The logits after the last token, or after every one."""
        batch = llama_cpp.llama_batch_get_one(ids := (ctypes.c_int32 * len(tokens))(*tokens), len(ids))
        if every:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = len(tokens) if every else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def logits(self, tokens: Sequence[int], *, every: bool = True) -> np.ndarray:
        """For a new sequence. The array is valid until the next call."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self._extend(tokens, every=every)

    def generate(self, prompt: Sequence[int], count: int) -> list[int]:
        new = [int(self.logits(prompt, every=False).argmax())]
        while len(new) < count:
            new.append(int(self._extend(new[-1:]).argmax()))
        return new
