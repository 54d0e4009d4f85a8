import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sneppx_jax as sx
from sneppx_jax.data import cache, encoding, store


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """The folders that were tokenised into."""
    monkeypatch.setenv("SNEPPX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SMALLEST_KEPT", 0)
    folders = []
    write = encoding.write_tokens
    monkeypatch.setattr(encoding, "write_tokens", lambda folder, *rest: (folders.append(folder), write(folder, *rest)))
    return folders


def text(path, **options):
    return bytes(sx.data.tokenize(path, **options)[0].tokens.tolist())


def test_data_is_tokenised_once_and_again_when_it_changes(write, writes, tmp_path, capsys):
    path = write("a.txt", "one")
    first = sx.data.tokenize(path)
    assert (text(path), len(writes), capsys.readouterr().err) == (b"one", 1, "Tokenising 3 bytes of data.\n")
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text(path, progress=False) == b"two"
    assert not capsys.readouterr().err
    (tokens,) = tmp_path.glob("cache/data/*/*/tokens")
    assert tokens.parents[1].stat().st_mode & 0o077 == 0
    assert bytes(first[0].tokens.tolist()) == b"one"


def test_new_data_evicts_only_tokens_that_were_not_used_for_a_month(write, writes, tmp_path):
    paths = [write(f"{name}.txt", name) for name in ("unused", "used", "new")]
    still_open = sx.data.tokenize(paths[0])
    text(paths[1])
    own = tmp_path / "cache/data/my/corpus"
    own.mkdir(parents=True)
    month_ago = time.time() - 31 * 24 * 3600
    for folder in tmp_path.glob("cache/data/*/*"):
        os.utime(folder, (month_ago, month_ago))
    text(paths[1])
    text(paths[2])
    assert {file.read_bytes() for file in tmp_path.glob("cache/data/*/*/tokens")} == {b"used", b"new"}
    assert own.exists()
    assert bytes(still_open[0].tokens.tolist()) == b"unused"


def test_another_template_or_tokenizer_gets_its_own_tokens(write, writes, chatml):
    path = write("a.jsonl", [{"prompt": "a", "completion": "b"}])
    template = write("t.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}")
    counts = [sx.data.tokenize(path, chatml, chat_template=choice).num_tokens for choice in (None, template, None)]
    assert counts[0] == counts[2] > counts[1] == 3
    assert len(writes) == 2


@pytest.mark.parametrize("name", ["tokens", "starts", "summary.json"])
def test_what_a_kill_or_a_full_disk_left_is_made_again(write, writes, tmp_path, name):
    path = write("a.txt", "some text")
    text(path)
    (file,) = tmp_path.glob(f"cache/data/*/*/{name}")
    os.truncate(file, 4)
    shutil.copytree(file.parent, writes[0])
    assert text(path) == b"some text"
    assert not writes[0].exists()


def test_of_two_at_once_one_tokenises(write, writes):
    path = write("a.txt", "some text")
    start = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: (start.wait(), text(path))[1], range(2))) == [b"some text"] * 2
    assert len(writes) == 1


def test_a_file_that_grows_meanwhile_is_not_kept(write, writes, monkeypatch, tmp_path):
    path = write("a.txt", "some")
    finish = store.Writer.finish
    monkeypatch.setattr(store.Writer, "finish", lambda writer: (path.write_text("some more"), finish(writer)))
    with pytest.raises(ValueError, match=r"a\.txt changed while it was read"):
        text(path)
    assert not list(tmp_path.glob("cache/data/*/*/"))


@pytest.mark.usefixtures("writes")
def test_a_cache_that_cannot_be_made_costs_only_time(write):
    write("cache", "a file")
    assert text(write("a.txt", "some text")) == b"some text"
