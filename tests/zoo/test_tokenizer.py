import json
import random

import pytest

from sneppx_jax import zoo
from tests.zoo import tiny

MESSAGES = [{"role": "user", "content": "w5"}]
END, A, B, SPACE_A = 2, 260, 261, 262


def byte_tokens(data):
    return [3 + byte for byte in data]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% generation %}w7{% endgeneration %}", [7]),
        ("{% if tools is not none %}w1 {% endif %}{% if documents is not none %}w2 {% endif %}w3", [3]),
        ([{"name": "tool_use", "template": "w1"}, {"name": "default", "template": "w2"}], [2]),
    ],
)
def test_templates(tmp_path, template, expected):
    tiny.add_tokenizer(tmp_path, template)
    assert zoo.Tokenizer(tmp_path).encode_chat(MESSAGES) == expected


def test_the_template_is_sandboxed_and_messages_stay_text(tmp_path):
    messages = [{"role": "user", "content": "w5 {{ 'w7' }}"}]
    tiny.add_tokenizer(tmp_path)
    assert zoo.Tokenizer(tmp_path).encode_chat(messages) == [96, 5, 0, 0, 0, 97]
    tiny.add_tokenizer(tmp_path, "{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
        zoo.Tokenizer(tmp_path).encode_chat(messages)


def test_byte_order_marks_change_nothing(tmp_path):
    tiny.add_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("w4 {{ word }}")
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), "utf-8-sig")
    assert zoo.Tokenizer(tmp_path).encode_chat(MESSAGES, word="w6") == [4, 6]


@pytest.mark.parametrize("model_type", ["llama", "custom"])
def test_a_folders_code_never_runs(tmp_path, model_type):
    code = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    tiny.add_sentencepiece_tokenizer(tmp_path, auto_map=code)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert zoo.Tokenizer(tmp_path).encode("a") == [SPACE_A]


def test_a_token_declared_only_in_the_settings(tmp_path):
    tiny.add_byte_level_tokenizer(tmp_path, added_tokens_decoder={"257": {"content": "<|new|>", "special": True}})
    assert zoo.Tokenizer(tmp_path).encode("<|new|>") == [257]


def test_no_space_follows_a_special_token_unless_legacy(tmp_path):
    tiny.add_sentencepiece_tokenizer(tmp_path)
    assert zoo.Tokenizer(tmp_path).encode("a</s>b") == [SPACE_A, END, B]


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    tiny.add_sentencepiece_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        zoo.Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("prompt", "new", "expected"),
    [
        ([A], [*byte_tokens(b"\n\xf0"), SPACE_A], ["\n", "\ufffd a"]),
        ([A, *byte_tokens("\ufffd".encode())], [SPACE_A, B], [" a", "b"]),
        ([A], [B, *byte_tokens(b"\xf0")], ["b", "\ufffd"]),
        ([A, *byte_tokens(b"\xc3")], byte_tokens(b"\xa9"), ["é"]),
        ([A], [B, END, SPACE_A], ["b", " a"]),
    ],
)
def test_streaming_broken_characters(tmp_path, prompt, new, expected):
    tiny.add_sentencepiece_tokenizer(tmp_path)
    assert list(zoo.Tokenizer(tmp_path).pieces(new, prompt)) == expected


def test_any_bytes_stream_to_their_whole_text(tmp_path):
    tiny.add_byte_level_tokenizer(tmp_path)
    tokenizer, rng = zoo.Tokenizer(tmp_path), random.Random(0)
    prompt, choices = tokenizer.encode("a\ufffd"), tokenizer.encode("a é🙂\ufffd</s>")
    for _ in range(300):
        tokens = rng.choices(choices, k=8)
        assert "".join(tokenizer.pieces(tokens, prompt)) == tokenizer.decode(tokens)
