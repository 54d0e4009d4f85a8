"""Seeded properties of the readers: what is written comes back, and damage gives a result or a ValueError."""

import io
import json
import random

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse

from sneppx_jax import sparse, zoo
from sneppx_jax._core import tensor_files
from sneppx_jax.cli import sweep
from sneppx_jax.train import TrainConfig, read_text
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.zoo.loading import read_config
from tests.zoo import tiny

PIECES = [*'\n\r\t ,;"#%-+.e09[]{}:\0\xa0\ufeff\u0663', "", "nan", "1e999", "9" * 30]
VALUES = [None, -1, 1.5, True, "x", "", [], [1], ["x"], {}, {"a": 1}, [{}], [{"name": "default"}], 10**30]


def damaged(data, count):
    """Copies of these bytes, each with a few short stretches replaced."""
    rng = random.Random(0)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(copy))
            copy[start : start + rng.randrange(3)] = rng.choice(PIECES).encode()
        yield bytes(copy)


def with_a_wrong_field(data):
    """Copies of a JSON object, each with one field changed, at any depth."""
    for name, old in data.items():
        for value in [*VALUES, *(with_a_wrong_field(old) if isinstance(old, dict) else ())]:
            yield data | {name: value}


def check_read_or_refused(path, contents, read):
    """Any other exception fails the test, and so does a reader that takes or refuses everything."""
    outcomes = set()
    for content in contents:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        try:
            read(path)
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    "text",
    [
        'from,to,weight\n"Lee, A",Bob,2.5\nBob,Cy,1e3\n',
        "# votes\n1 2\n2 3.0\n3 1e+00\n",
        "%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 2\n2 1 1.5\n3 3 -2e3\n",
        "%%MatrixMarket matrix array integer general\n2 2\n1\n2\n3\n4\n",
    ],
    ids=["names", "numbers", "coordinate", "array"],
)
def test_damaged_graphs(tmp_path, text):
    check_read_or_refused(tmp_path / "graph", damaged(text.encode(), 300), sparse.read_graph)


@pytest.mark.parametrize("seed", range(12))
def test_matrix_market_files_come_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    a = rng.integers(-9, 9, (5, 5)) * (rng.random((5, 5)) < 0.5) * [1, 0.25, 0.5 + 1j][seed % 3]
    a = [a[:3], a + a.T, a - a.T, a + a.conj().T][seed % 4]
    scipy.io.mmwrite(written := io.BytesIO(), scipy.sparse.coo_array(a) if rng.random() < 0.5 else a)
    lines = [line.replace(" ", rng.choice(["  ", "\t", "\xa0"])) for line in written.getvalue().decode().splitlines()]
    (tmp_path / "a.mtx").write_bytes("".join(line + rng.choice(["\n", " \r\n", "\n\n"]) for line in lines).encode())
    np.testing.assert_array_equal(sparse.read(tmp_path / "a.mtx").to_scipy().toarray(), a)


def test_training_text_keeps_every_byte_but_its_line_ends(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        data = b"a" + bytes(rng.choices(b"ab \r\n\xc3\xa9\xff\x85\x1a", k=20))
        (tmp_path / "text").write_bytes(rng.choice([b"", b"\xef\xbb\xbf"]) + data)
        assert read_text(tmp_path / "text") == data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def test_damaged_safetensors(tmp_path):
    data, rng = safetensors.numpy.save({"a": np.ones((2, 3), np.float32), "b": np.arange(4)}), random.Random(0)
    changed = (data[:i] + bytes([rng.choice(b'0189",{\0')]) + data[i + 1 :] for i in range(len(data)))
    check_read_or_refused(tmp_path / "a.safetensors", [*changed, *damaged(data, 100)], tensor_files.read)


def test_a_wrong_field_in_a_tokenizers_settings(tmp_path):
    tiny.add_tokenizer(tmp_path)
    end = {"__type": "AddedToken", "content": "end"}
    settings = {"chat_template": "{{ bos_token + eos_token }}", "bos_token": "w1", "eos_token": end}

    def read(path):
        return zoo.Tokenizer(path.parent).encode_chat([{"role": "user", "content": "w1"}])

    check_read_or_refused(tmp_path / "tokenizer_config.json", [*with_a_wrong_field(settings), settings], read)
    assert read(tmp_path / "tokenizer_config.json") == [1, 97]
    with pytest.raises(ValueError, match="not valid Unicode"):
        zoo.Tokenizer(tmp_path).encode("caf\udce9")
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}", "utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja: .*UTF-8"):
        zoo.Tokenizer(tmp_path)


def test_a_wrong_field_in_the_generation_config(tmp_path):
    (tmp_path / "config.json").write_text(zoo.config_to_json(tiny.config("llama")))
    contents = with_a_wrong_field({"eos_token_id": 2})
    check_read_or_refused(tmp_path / "generation_config.json", contents, lambda path: read_config(path.parent))


def test_a_wrong_field_in_a_runs_manifest(tmp_path):
    manifest = {"format_version": 1, "config": TrainConfig().identity(), "data_sha256": "0"}
    contents = [manifest, *with_a_wrong_field(manifest)]
    check_read_or_refused(
        tmp_path / "run.json", contents, lambda path: RunFolder(path.parent).manifest.check_describes(manifest)
    )


def test_a_sweeps_values_come_back_in_any_order():
    rng = random.Random(0)
    for _ in range(50):
        values = {name: list(map(str, rng.sample(range(-9, 99), rng.randint(1, 3)))) for name in ("lr", "model.width")}
        groups = [[f"--{name}", *words] for name, words in values.items()] + [["--seeds", "2"]]
        groups = [rng.choice([group, ["=".join(group[:2]), *group[2:]]]) for group in rng.sample(groups, 3)]
        found, rest = sweep._separate([word for group in groups for word in group])
        assert (found, rest) == ({name: [[x] for x in words] for name, words in values.items()}, ["--seeds", "2"])
