"""A GGUF file that is damaged, or that asks for what the zoo cannot do, is refused by name."""

import struct

import numpy as np
import pytest

from sneppx_jax import zoo
from tests.zoo import gguf_files

NAME = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    _, metadata, tensors = gguf_files.llama(tmp_path_factory.mktemp("llama"))
    return metadata, tensors


@pytest.fixture
def path(contents, tmp_path):
    return gguf_files.write(tmp_path / "model.gguf", "llama", *contents)


@pytest.mark.parametrize(
    ("after", "offset", "code", "value", "message"),
    [
        ("GGUF", -4, "4s", b"<htm", "not a GGUF file"),
        ("GGUF", 0, "<I", 7, "version 7"),
        ("GGUF", 0, ">I", 3, "big-endian"),
        ("GGUF", 4, "<Q", 2**60, "1,152,921,504,606,846,976 tensors"),
        ("GGUF", 12, "<Q", 2**60, "keys"),
        ("GGUF", 20, "<Q", 2**64 - 1, "truncated or damaged in its header"),
        ("tokenizer.ggml.token_type", 8, "<Q", 2**60, "items in an array"),
        ("tokenizer.ggml.tokens", 0, "<I", 77, "77 is not a valid GGUFValueType"),
        ("tokenizer.ggml.tokens", 4, "<I", 9, "array of arrays"),
        ("tokenizer.ggml.tokens", 16, "<Q", 2**63, "truncated or damaged in its header"),
        (NAME, 0, "<I", 2**31, "truncated or damaged in its header"),
        (NAME, 4, "<Q", 2**62, f"truncated in the tensor {NAME}"),
        (NAME, 4, "<Q", 0, f"{NAME} must have 1 to 4 axes"),
        (NAME, 20, "<I", 142, f"{NAME} has the unsupported type 142"),
        (NAME, 20, "<I", 24, f"{NAME} has the unsupported type I8"),
        (NAME, 20, "<I", 12, f"{NAME} are not whole blocks of Q4_K"),
        (NAME, 24, "<Q", 2**64 - 32, f"truncated in the tensor {NAME}"),
    ],
)
def test_an_absurd_header(path, after, offset, code, value, message):
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(after.encode()) + len(after) + offset, value)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        zoo.load(path)


def test_a_file_that_is_cut_anywhere(path):
    data = path.read_bytes()
    zoo.load(path)  # What is known of the whole file must not serve for the cut one.
    for size in np.unique(np.geomspace(4, len(data) - 1, 80).astype(int)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"model\.gguf cannot be read: it is truncated"):
            zoo.load(path)


def test_weights_whose_line_ends_were_converted(path):
    """Those of the header stay, since a change there is refused for another reason."""
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + data[middle:].replace(b"\n", b"\r\n"))
    with pytest.raises(ValueError, match="bytes more than its tensors take"):
        zoo.load(path)


def test_any_changed_byte_of_the_header_loads_or_is_refused(path):
    data = path.read_bytes()
    rng = np.random.default_rng(0)
    keys = np.arange(data.index(b"tokenizer.ggml.tokens"))
    tensors = data.index(b"tokenizer.ggml.merges") + np.arange(600)
    refused = 0
    for position in rng.choice(np.concatenate([keys, tensors]), 100):
        path.write_bytes(data[:position] + rng.bytes(1) + data[position + 1 :])
        try:
            zoo.load(path)
        except ValueError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, r"general\.architecture .* got 'mamba'"),
        ({"general.type": "adapter"}, {}, r"general\.type .* got 'adapter'"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, r"llama\.attention\.clamp_kqv is not supported"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "dynamic"),
        ({"llama.block_count": 10**9}, {}, "block_count"),
        ({"llama.block_count": "2"}, {}, "block_count"),
        ({"llama.block_count": None}, {}, r"llama\.block_count is missing"),
        ({"llama.block_count": 1}, {}, r"no place for the tensor blk\.1\."),
        ({"llama.expert_count": 9999, "llama.expert_used_count": 1}, {}, "exps"),
        ({"llama.attention.key_length": 2**30}, {}, r"attn_q\.weight must have shape"),
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, dtype="f4")}, "not Llama 3's scaling"),
        ({}, {NAME: None}, f"{NAME} is missing"),
        ({}, {NAME: np.zeros((96, 64), "f4")}, f"{NAME} must have shape"),
    ],
)
def test_what_cannot_be_reproduced(contents, tmp_path, keys, tensors, message):
    def changed(old, new):
        return {name: value for name, value in (old | new).items() if value is not None}

    path = gguf_files.write(tmp_path / "model.gguf", "llama", *map(changed, contents, (keys, tensors)))
    with pytest.raises(ValueError, match=message):
        zoo.load(path)


def test_a_wrong_path_says_what_to_give(path):
    with pytest.raises(FileNotFoundError, match=f"one GGUF file, as {path}"):
        zoo.load(path.parent)
    with pytest.raises(FileNotFoundError, match=r"other\.gguf does not exist"):
        zoo.load(str(path.with_name("other.gguf")))
