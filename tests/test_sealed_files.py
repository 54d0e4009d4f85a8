"""The files of graphs and programs, when they are damaged, of another kind, or cannot be written."""

import errno
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

import sneppx_jax as sx
from sneppx_jax._core.sealed_files import Format

FORMAT = Format("sx.npe", version=1)
DOCUMENT = {"size": 12}
WEIGHTS = np.float32([1, 2])


@pytest.fixture
def path(tmp_path):
    FORMAT.write(tmp_path / "file", DOCUMENT, {"w": WEIGHTS})
    return tmp_path / "file"


def read(path):
    with FORMAT.read(path) as (document, arrays):
        return document, {name: (x.dtype, x.tolist()) for name, x in arrays.items()}


def test_every_cut_and_every_flipped_bit_is_refused(path):
    whole = path.read_bytes()
    assert read(path) == (DOCUMENT, {"w": (np.float32, [1, 2])})
    damaged = [whole[:length] for length in range(len(whole))] + [whole + b"\0"]
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        damaged.append(flipped)
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=path.name):
            read(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: Format("sx.npe", version=2).write(path, {}, {}), "version 2, and this sneppx-jax reads up to 1"),
        (lambda path: sx.graph.GraphBuilder().save(path), "saved by 'sx.graph', so sx.npe.load cannot"),
        (lambda path: safetensors.numpy.save_file({"w": WEIGHTS}, path), "not one that sx.npe saved"),
        (lambda path: path.write_bytes(pickle.dumps(DOCUMENT)), "not a safetensors file"),
        (lambda path: path.write_bytes((2**62).to_bytes(8, "little") + path.read_bytes()[8:]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: FORMAT.write(path, {}, {}), "not a valid file of sx.npe: it lacks 'instructions'"),
    ],
)
def test_the_refusal_gives_the_cause(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        sx.npe.load(path)


def test_a_failed_save_leaves_the_folder_as_it_was(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.with_name(".file").write_text("another file")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space") as caught:
        sx.npe.Program().save(path)
    assert caught.value.filename == str(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_saving_through_a_link_replaces_its_file_which_stays_private(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    FORMAT.write(link, "new", {})
    assert read(path) == ("new", {})
    assert path.stat().st_mode & 0o777 == 0o600


def test_saving_to_a_pipe_writes_into_it(path):
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        FORMAT.write(pipe, DOCUMENT, {"w": WEIGHTS})
        assert reader.read() == path.read_bytes()
    assert pipe.is_fifo()
