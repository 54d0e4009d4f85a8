"""llama.cpp, through llama-cpp-python.

Build the library for this processor, since the packaged one runs at half the speed:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

For AVX2, build it again with `-DGGML_NATIVE=OFF -DGGML_AVX2=ON` and pip's `--target`. The environment variable
`LLAMA_CPP_LIB_PATH` then selects that copy's `llama_cpp/lib`.
"""

import weakref
from typing import ClassVar

import llama_cpp
import numpy as np

from experiments.benchmarks import isa
from experiments.benchmarks.llm import gguf_files, works
from experiments.benchmarks.llm.engine import THREADS, Choices, Settings, Source, scored_loss
from experiments.benchmarks.llm.works import Steps, Timer, Tokens, Work

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


class Context:
    """A KV cache for some sequences, with room for `capacity` tokens in each."""

    def __init__(self, model: int, sequences: int, capacity: int, settings: Settings) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_ctx = params.n_batch = sequences * capacity
        params.n_ubatch = settings["chunk"]
        params.n_threads = params.n_threads_batch = settings["threads"]
        params.flash_attn_type = int(settings["flash"])
        params.kv_unified = settings["unified_cache"]
        params.type_k = getattr(llama_cpp, f"GGML_TYPE_{settings['cache']}")
        # Only flash attention reads quantised values.
        params.type_v = params.type_k if settings["flash"] or settings["cache"] == "F32" else llama_cpp.GGML_TYPE_F16
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)

    def _extend(self, rows: list[Tokens], first_position: int, *, every_token: bool = False) -> np.ndarray:
        """The logits after each row's last token, or after every one. They are valid until the next call."""
        if first_position == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch = self._batch
        slot = 0
        for sequence, row in enumerate(rows):
            for position, token in enumerate(row, first_position):
                batch.token[slot] = token
                batch.pos[slot] = position
                batch.n_seq_id[slot] = 1
                batch.seq_id[slot][0] = sequence
                batch.logits[slot] = every_token
                slot += 1
            batch.logits[slot - 1] = True
        batch.n_tokens = slot
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        outputs = slot if every_token else len(rows)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (outputs, self._vocabulary))

    def logits(self, tokens: Tokens) -> np.ndarray:
        """After each token of a new sequence."""
        return self._extend([tokens], 0, every_token=True)

    def decode(self, prompts: list[Tokens], count: int) -> Steps:
        rows = prompts
        position = 0
        for _ in range(count):
            tokens = self._extend(rows, position).argmax(axis=1).tolist()
            yield tokens
            position += len(rows[0])
            rows = [[token] for token in tokens]


class LlamaCpp:
    """Weights are repacked as they load, which is llama.cpp's default."""

    PRECISIONS: ClassVar[tuple[str, ...]] = ("int8", "int4")
    CHOICES: ClassVar[Choices] = {
        "threads": THREADS,
        "flash": (True, False),
        "cache": ("F16", "Q8_0", "F32"),
        "chunk": (512, 128),
        "unified_cache": (False, True),
    }

    def __init__(self, source: Source) -> None:
        isa.check_ggml("llama.cpp", llama_cpp.llama_print_system_info().decode())
        self._source = source
        path = gguf_files.converted(source)
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        weakref.finalize(self, llama_cpp.llama_model_free, self._model)

    def context(self, sequences: int, capacity: int, settings: Settings) -> Context:
        return Context(self._model, sequences, capacity, settings)

    def timer(self, work: Work, settings: Settings) -> Timer:
        context = self.context(work.sequences, work.prompt + work.new_tokens, settings)
        return works.timer(self._source.model, work, context.decode)

    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        context = self.context(1, windows.shape[1], settings)
        return float(np.mean([scored_loss(context.logits(row.tolist()), row) for row in windows]))
