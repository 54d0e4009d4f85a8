import json

import pytest

from sneppx_jax import zoo
from sneppx_jax.cli import main
from sneppx_jax.lm.sampling import Sampler
from sneppx_jax.lm.settings import resolve
from tests.zoo import tiny

PROMPT, END = [96, 5, 6, 97], 97


@pytest.fixture
def folder_with(tmp_path):
    folder = tmp_path / "model"
    zoo.save(tiny.model("llama"), folder)
    tiny.add_tokenizer(folder)

    def write(**settings):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1000} | settings))
        return folder

    return write


@pytest.mark.parametrize(
    ("stated", "given", "expected"),
    [
        ({}, {}, Sampler()),
        ({}, {"top_p": 0.9}, Sampler(1.0, top_p=0.9)),
        ({"temperature": 0.6, "typical_p": 0.5}, {}, Sampler()),
        ({"temperature": 0}, {"top_k": 5}, Sampler(1.0, top_k=5)),
        ({"do_sample": True, "temperature": 0.6, "num_beams": 1}, {}, Sampler(0.6, top_k=50)),
        ({"do_sample": True, "top_p": 0.8, "min_p": 0.1}, {"temperature": 2, "top_k": 0}, Sampler(2.0, None, 0.8, 0.1)),
        ({"do_sample": True, "top_p": 0.8}, {"temperature": 0}, Sampler()),
    ],
)
def test_the_caller_overrides_the_file(stated, given, expected):
    assert resolve(json.dumps(stated), given).sampler(99) == expected


@pytest.mark.parametrize(
    "stated", [{"num_beams": 4}, {"typical_p": 0.5, "do_sample": True}, {"repetition_penalty": "high"}]
)
def test_what_cannot_be_applied_is_refused_by_name(folder_with, stated):
    model = zoo.load(folder_with(**stated))
    with pytest.raises(ValueError, match=rf"generation_config\.json, {next(iter(stated))}.*generation_config=False"):
        zoo.generate(model, [PROMPT], 1)
    assert zoo.stream(model, [PROMPT], 1, generation_config=False)


def test_the_library_and_the_command_apply_the_file_alike(folder_with, capsys):
    folder = folder_with(repetition_penalty=3.0, max_new_tokens=12, suppress_tokens=[END, 98])
    model, expected = zoo.load(folder), []
    for _ in range(12):
        tokens = PROMPT + expected
        logits = model([tokens + [0] * (16 - len(tokens))])[0, len(tokens) - 1].tolist()
        scores = [min(x * 3, x / 3) if token in tokens else x for token, x in enumerate(logits[:END])]
        expected.append(scores.index(max(scores)))
    assert zoo.generate(model, [PROMPT], 12) == [expected] != zoo.generate(model, [PROMPT], 12, repetition_penalty=1)
    assert main(["generate", str(folder), "w5 w6"]) == 0
    assert capsys.readouterr().out.strip() == zoo.Tokenizer(folder).decode(expected)


def test_settings_in_an_older_config_are_read_and_saved(folder_with, tmp_path):
    folder = folder_with()
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_beams": 2}))
    zoo.save(zoo.load(folder), tmp_path / "copy")
    with pytest.raises(ValueError, match="num_beams=2"):
        zoo.generate(zoo.load(tmp_path / "copy"), [PROMPT], 1)


def test_the_command_answers_through_the_template_up_to_the_tokenizers_end(folder_with, capsys):
    folder = folder_with(suppress_tokens=list(range(90)), min_new_tokens=40)
    assert main(["generate", str(folder), "w5 w6", "--temperature", "9"]) == 0
    (new,) = zoo.generate(zoo.load(folder), [PROMPT], 400, temperature=9.0, stop_tokens=[END])
    assert 98 in new
    assert 40 < len(new) < 400
    assert capsys.readouterr().out.strip() == zoo.Tokenizer(folder).decode(new).replace("\x1b", "\ufffd")
