"""`keep_freed_memory` changes the whole process, so it is tried in another."""

import ctypes
import json
import platform
import subprocess
import sys

import pytest

import sneppx_jax as sx
from sneppx_kernels.runtime import elf, recycling

SCRIPT = """
import ctypes, functools, json, resource
import jax, jax.numpy as jnp, psutil
import sneppx_jax as sx

PR_SET_THP_DISABLE = 41
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)

@functools.partial(jax.jit, static_argnums=1)
def step(x, megabytes):
    temporary = jnp.broadcast_to(x, (megabytes, len(x)))
    temporary = jax.lax.fori_loop(0, x[0].astype(int), lambda i, rows: rows.at[i].add(1), temporary)
    rows = temporary[:8].reshape(-1, 64)
    weights = jax.nn.softmax(rows[:2048] @ rows[2048:4096].T)  # XLA's library of products has buffers of its own.
    return temporary[x[1].astype(int) - 1], weights @ rows[:2048]

def faults_in(steps, *sizes):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for megabytes in sizes * steps:
        assert step(x, megabytes)[0].block_until_ready().unsafe_buffer_pointer() % 64 == 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def resident():
    return psutil.Process().memory_info().rss >> 20

x = jnp.ones(1 << 18)
faults_in(1, 100, 40)  # JAX's threads are running before the call.
report = {"plain": faults_in(1, 100, 40), "works": sx.devices.keep_freed_memory(), "at first": resident()}
faults_in(3, 100, 40)
report |= {"kept": faults_in(20, 100, 40), "after many steps": resident(), "sum": float(step(x, 100)[0].sum())}
faults_in(1, 110, 120, 130, 140, 150)
report["after many sizes"] = resident()
sx.devices.keep_freed_memory(0)
report["released"] = resident()
print(json.dumps(report))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_steps_stop_faulting_and_memory_stays_bounded():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["works"]
    assert report["sum"] == 2 << 18
    assert report["kept"] / 20 < report["plain"] / 10
    assert report["after many steps"] < report["at first"] + 2 * 140  # A step can start before the last one's is freed.
    assert report["after many sizes"] < report["at first"] + 256 + 150 + 100
    assert report["released"] < report["after many sizes"] - 100  # The last step may still hold its own block.


def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(recycling, "_install", recycling._install.__wrapped__)
    assert sx.devices.keep_freed_memory() is False


def test_a_preloaded_allocator_is_left_alone(monkeypatch):
    slots = {name: ctypes.c_void_p(4096) for name in ("malloc", "posix_memalign", "free")}
    monkeypatch.setattr(elf, "call_slots", lambda _: slots)
    monkeypatch.setattr(recycling, "_install", recycling._install.__wrapped__)
    assert sx.devices.keep_freed_memory() is False
    assert {slot.value for slot in slots.values()} == {4096}


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="limit"):
        sx.devices.keep_freed_memory(-1)
