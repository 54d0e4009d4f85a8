import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from sneppx_jax import zoo
from sneppx_jax.cli import main
from tests.zoo import tiny

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    zoo.save(tiny.model("llama"), tmp_path / "model")
    tiny.add_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_comes_back_from_its_shards(family, tmp_path):
    model = tiny.model(family)
    zoo.save(model, tmp_path, max_shard_bytes=50_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = zoo.load(tmp_path)
    assert loaded.config == model.config
    chex.assert_trees_all_equal(loaded.arrays(), model.arrays())


def test_quantising_while_loading_equals_quantising_afterwards(folder):
    chex.assert_trees_all_equal(zoo.load(folder, quantize="int4").arrays(), zoo.load(folder).quantized("int4").arrays())


def test_saving_merges_adapters_and_keeps_the_tokenizer(folder, tmp_path):
    model = zoo.load(folder, dtype="bfloat16")
    model = model.with_lora(jax.tree.map(lambda x: x + 0.03, zoo.init_lora(model, 2, jax.random.key(0))))
    zoo.save(model, tmp_path / "merged")
    np.testing.assert_allclose(zoo.load(tmp_path / "merged")(tiny.TOKENS), model(tiny.TOKENS), atol=1e-3)
    assert zoo.Tokenizer(tmp_path / "merged").encode("w3 w7") == [3, 7]
    with pytest.raises(FileExistsError, match="not an empty folder"):
        zoo.save(model, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].T.copy()}), f"{NAME} must have shape"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].astype(np.int8)}), f"{NAME} must be floating"),
        (lambda tensors: tensors.update(extra=tensors[NAME]), "tensor extra"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, message):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        zoo.load(folder)


def test_a_truncated_file_names_the_tensor(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        zoo.load(folder)


def test_pickles_and_files_outside_the_folder_are_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        zoo.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NAME: "../other.safetensors"}}))
    with pytest.raises(ValueError, match="not a file of the model's folder"):
        zoo.load(folder)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        zoo.load(folder / "absent")


def test_the_template_is_sandboxed_and_messages_stay_text(folder):
    messages = [{"role": "user", "content": "w5 {{ 'w7' }}"}]
    assert zoo.Tokenizer(folder).encode_chat(messages) == [96, 5, 0, 0, 0, 97]
    tiny.add_tokenizer(folder, "{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
        zoo.Tokenizer(folder).encode_chat(messages)


def test_the_command_answers_through_the_template(folder, capsys):
    (folder / "generation_config.json").write_text('{"eos_token_id": 1000}')
    assert main(["generate", str(folder), "w5 w6", "--length", "600", "--temperature", "9", "--top-p", "1"]) == 0
    printed = capsys.readouterr().out
    (new,) = zoo.generate(zoo.load(folder), [[96, 5, 6, 97]], 600, temperature=9.0)
    assert 98 in new
    assert printed.strip() == zoo.Tokenizer(folder).decode(new).replace("\x1b", "\ufffd")
