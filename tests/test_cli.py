"""What all the commands share: help, mistakes, closed pipes and Ctrl-C."""

import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import sneppx_jax as sx
from sneppx_jax import sparse
from sneppx_jax.cli import COMMANDS, main


def in_new_process(arguments, before="", after="", **options):
    script = f"import sys\n{before}\nfrom sneppx_jax.cli import main\nstatus = main()\n{after}\nsys.exit(status)"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", script, *arguments], text=True, check=False, **options)


def with_command(body):
    """Code that makes `sneppx doctor` run these statements, which spares the process an import of JAX."""
    module = f"import signal\ndef job(): {body}\ndef parse(_): return job"
    return f"{module}\nsys.modules['sneppx_jax.cli.doctor'] = sys.modules[__name__]"


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_help_imports_nothing_slow(arguments):
    done = in_new_process(arguments, after="assert not {'jax', 'numpy', 'tyro'} & sys.modules.keys()")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(command in done.stdout for command in COMMANDS)


EVERY_HELP_AND_TYPO = """
import contextlib
from sneppx_jax.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert main([command, "--nonsense"]) == 1
assert main(["train", "--steps", "many"]) == main(["sweep", "--lr", "0.1", "much"]) == 1
"""


def test_each_command_answers_help_and_typos_without_importing_jax():
    done = in_new_process(["--version"], EVERY_HELP_AND_TYPO, after="assert 'jax' not in sys.modules")
    assert done.returncode == 0, done.stderr
    assert all(f"usage: sneppx {command}" in done.stdout for command in COMMANDS)
    assert done.stdout.endswith(f"sneppx-jax {sx.__version__}\n")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("trian", "'trian' is not a command; choose from train"),
        ("doctor --nonsense", "--nonsense"),
        ("train --steps many", "--steps"),
        ("sweep --seeds many", "--seeds"),
        ("generate", "MODEL"),
        ("generate . --no-chat", "PROMPT"),
        ("generate . hello --quantize int3", "int3"),
        ("generate . hello --max-new-tokens -1", "length must be in"),
        ("generate . hello", "neither a run nor a model"),
        ("pagerank a.txt --top many", "--top"),
        ("pagerank .", "directory"),
        ("pagerank a.txt --names True --max-iterations 99999999999", "max_iterations"),
        ("spmv a.txt --seconds inf", "seconds"),
        ("spmv absent.mtx", "absent.mtx"),
    ],
)
def test_a_mistake_is_one_line(words, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("1 2\n")
    assert main(words.split()) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), error.isascii()) == ("", 1, True)
    assert named in error


@pytest.mark.parametrize(("name", "message"), [("runs/frist", "did you mean runs/first?"), ("runs/zzz", "no network")])
def test_a_mistyped_run_is_not_blamed_on_the_hub(name, message, capsys, tmp_path, monkeypatch):
    def download(*args, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    (tmp_path / "runs/first/run.json").touch()
    assert main(["generate", name, "hello"]) == 1
    assert message in capsys.readouterr().err


def test_an_array_that_xla_cannot_allocate_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(sparse, "read", lambda *_, **__: jnp.zeros((2**29, 2**29)).block_until_ready())
    assert main(["spmv", "a.mtx"]) == 1
    assert "Out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("body", ["print('a')", "print('a' * 10**6)", "print('a'); sys.exit()"])
def test_a_closed_pipe_is_quiet(body):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        done = in_new_process(["doctor"], with_command(body), stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


def test_text_that_the_terminal_cannot_encode_is_escaped():
    done = in_new_process(["doctor"], with_command(r"print('Zo\xeb')"), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "Zo\\xeb\n")


def test_ctrl_c_is_not_lost_in_a_hook_of_the_garbage_collector():
    body = "import gc; gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT)); gc.collect(); print('on')"
    before = with_command(body) + "\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    done = in_new_process(["doctor"], before)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "", "")


COMPILE = (
    "import jax; jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); "
    "jax.jit(jax.numpy.sin)(1.0); jax.jit(jax.numpy.cos)(1.0)"
)


def test_programs_that_were_cut_short_in_the_cache_are_mended(tmp_path):
    def entries():
        done = in_new_process(["doctor"], with_command(COMPILE), env=os.environ | {"SNEPPX_CACHE_DIR": str(tmp_path)})
        assert (done.returncode, done.stderr) == (0, "")
        return sorted(tmp_path.glob("xla-*/*-cache"))

    cosine, sine = entries()
    cosine.write_bytes(cosine.read_bytes()[:100])
    sine.write_bytes(b"")
    sine.with_name(sine.name.replace("-cache", "-atime")).unlink()
    assert entries() == [cosine, sine]
    assert min(cosine.stat().st_size, sine.stat().st_size) > 100
