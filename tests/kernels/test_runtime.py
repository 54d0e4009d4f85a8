"""The dispatcher, the bridge, the thread pool and the compile cache."""

import ast
import ctypes
import dataclasses
import functools
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.runtime import bridge, cache, codegen, loader, simd
from sneppx_kernels.runtime.target import LANES, compiled
from tests.kernels.cases import NAMED, SMALL, TYPICAL
from tests.kernels.test_conformance import check, grad, over, with_derivatives

PACKAGE = Path(cache.__file__).parents[1]


def python(*arguments, **environment):
    root = Path(__file__).parents[2]
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@over(TYPICAL)
def test_the_platform_decides_the_backend(case):
    traced = jax.jit(lambda *args: (case.function(*args), grad(case.function)(*args))).trace(*case.arrays())
    on_cpu = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call @sneppx_" in on_cpu
    assert "callback" not in on_cpu
    for elsewhere in ("cuda", "tpu"):
        assert "custom_call" not in traced.lower(lowering_platforms=(elsewhere,)).as_text()


@over(SMALL + TYPICAL)
def test_the_xla_backend_reaches_no_tuned_kernel(case):
    function = with_derivatives(functools.partial(case.function, backend="xla"))
    assert "@sneppx_" not in jax.jit(function).lower(*case.arrays()).as_text()


@pytest.mark.parametrize("cases", [SMALL, TYPICAL], ids=["small", "typical"])
def test_every_kernel_is_in_the_conformance_suite(cases):
    programs = [jax.jit(functools.partial(case.function, backend="cpu")).lower(*case.arrays()) for case in cases]
    text = "".join(program.as_text() for program in programs)
    assert [file.parent.name for file in PACKAGE.glob("*/rules.py") if f"@sneppx_{file.parent.name}_" not in text] == []


def test_the_conformance_suite_notices_a_lost_gradient():
    """In bfloat16, all of this gradient is smaller than the tolerance of a result near 1."""
    case = NAMED["cross_entropy-ragged"]
    faulty = dataclasses.replace(case, function=lambda x, gain, **_: case.function(jax.lax.stop_gradient(x), gain))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(grad, faulty, None, case.arrays(jnp.bfloat16))


def test_users_can_ask_for_the_backend():
    x = jnp.ones((1, 2, 3))
    assert sx.ops.which_backend(grad(sx.ops.linear_scan), x, x) == [
        ("linear_scan", "cpu", "tuned for cpu"),
        ("linear_scan_backward", "cpu", "tuned for cpu"),
    ]
    assert sx.ops.which_backend(sx.ops.linear_scan, x, x, platform="tpu")[0].backend == "xla"
    (choice,) = sx.ops.which_backend(sx.ops.linear_scan, x * 1j, x * 1j)
    assert choice.backend == "xla"
    assert "not complex64" in choice.reason


@over(SMALL)
def test_a_forced_backend_runs_or_says_why_not(case):
    with pytest.raises(ValueError, match="backend must be None or one of"):
        case.function(*case.arrays(), backend="gpu")
    with pytest.raises(ValueError, match=r"backend='triton' cannot run .* (only xla, cpu|compiled for cpu)"):
        case.function(*case.arrays(), backend="triton")
    with pytest.raises(ValueError, match="compiled for cuda"):
        jax.jit(functools.partial(case.function, backend="cpu")).trace(*case.arrays()).lower(
            lowering_platforms=("cuda",)
        )


def test_a_forced_backend_refuses_a_dtype_that_it_lacks():
    with pytest.raises(ValueError, match="not complex64"):
        sx.ops.linear(jnp.ones(2, complex), jnp.ones((2, 2), complex), backend="cpu")


@over(SMALL)
def test_x64_mode(case):
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        args = case.arrays(np.float64)
        rounds_to_float32 = case.name.startswith(("photonic", "stored", "cached"))
        tolerance = 2e-6 if rounds_to_float32 else 1e-12
        expected = jax.jit(grad(case.reference))(*args)
        chex.assert_trees_all_close(grad(case.function)(*args), expected, atol=tolerance, rtol=0)
        assert case.function(*case.arrays(np.float32), backend="cpu").dtype == np.float32


def test_calls_from_many_threads_on_several_devices():
    functions = [jax.jit(grad(case.function)) for case in TYPICAL]
    calls = [
        (f, jax.device_put(case.arrays(seed=device.id), device))
        for f, case in zip(functions, TYPICAL, strict=True)
        for device in jax.devices()
    ]

    def call(pair):
        return jax.device_get(pair[0](*pair[1]))

    alone = list(map(call, calls))
    with ThreadPoolExecutor(8) as pool:
        chex.assert_trees_all_equal(list(pool.map(call, calls * 20)), alone * 20)


def test_importing_the_package_does_not_import_numba():
    script = "import sys, sneppx_jax as sx; [getattr(sx, name) for name in dir(sx)]; print('numba' in sys.modules)"
    assert python("-c", script).split() == ["False"]


def double(x):
    return 2 * x


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    compilations, compile_ = [], codegen.build
    monkeypatch.setattr(codegen, "build", lambda source: compilations.append(source) or compile_(source))
    monkeypatch.setenv("SNEPPX_CACHE_DIR", str(tmp_path))

    def load_and_call():
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loader.link(loader.object_code("double", double)))
        return function(21), len(compilations)

    assert load_and_call() == load_and_call() == (42, 1)

    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-40])
    assert load_and_call() == (42, 2)
    monkeypatch.setenv("SNEPPX_CACHE_DIR", str(stored / "below-a-file"))
    assert load_and_call() == (42, 3)


def test_a_write_to_the_cache_that_fails_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SNEPPX_CACHE_DIR", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # As a full disk does, this cuts the write short.
    try:
        assert loader.link(loader.object_code("double", double))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        loader.object_code("double", double)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edited", "stale"),
    [
        ("scan/xla.py", {"scan"}),
        ("convolution/cpu_tasks.py", {"convolution", "pooling"}),
        ("runtime/simd.py", {"scan", "convolution", "pooling"}),
        ("runtime/codegen.py", {"scan", "convolution", "pooling"}),
        ("runtime/handler.py", set()),
        ("runtime/dispatch.py", set()),
        ("spmv/xla.py", set()),
    ],
)
def test_an_edit_recompiles_only_the_kernels_that_can_depend_on_it(edited, stale, tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "_PACKAGE", copy)

    def keys():
        return {name: cache._key.__wrapped__(copy / name / "cpu.py") for name in ("scan", "convolution", "pooling")}

    before = keys()
    with (copy / edited).open("a") as file:
        file.write("EDITED = True\n")
    assert {name for name, key in keys().items() if key != before[name]} == stale


def test_code_that_was_imported_before_an_edit_is_not_stored_for_later_processes(tmp_path, monkeypatch):
    file = tmp_path / "task.py"
    file.write_text("EDITED = True\n")
    edited_at = file.stat().st_ctime

    def key(imported_at):
        monkeypatch.setattr(cache, "IMPORTED_AT", imported_at)
        return cache._key.__wrapped__(file)

    assert key(edited_at - 1) != key(edited_at + 1) == key(edited_at + 2)


def imported_files(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, file
            for module in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)):
                path = PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
                if path.exists():
                    yield path


def test_the_cache_sees_every_import():
    jax_side = {PACKAGE / "runtime" / f"{name}.py" for name in cache._JAX_SIDE}
    for file in [*PACKAGE.rglob("cpu*.py"), PACKAGE / "runtime/handler.py"]:
        covered = cache.sources(file)
        for source in covered:
            assert set(imported_files(source)) <= covered | jax_side, source


@compiled
def elementwise(index, x, results, scratch, settings):
    for i in range(0, len(x), LANES):
        value = simd.load_within(x, (i,), LANES)
        simd.store_within(results[0], (i,), simd.exp(value))
        simd.store_within(results[1], (i,), value)


@pytest.fixture
def run():
    def launch(x, scratch=()):
        results = bridge.floats(len(x)), jax.ShapeDtypeStruct(x.shape, jnp.bfloat16)
        return bridge.launch(elementwise, batch=(), tasks=1, cost=1, operands=x, results=results, scratch=scratch)

    return lambda x, **options: jax.device_get(jax.jit(functools.partial(launch, **options))(x))


def test_exp(run):
    x = np.linspace(-87, 1, 10001, dtype=np.float32)
    assert (abs(run(x)[0] / np.exp(x.astype(float)) - 1) < 3e-7 + 8e-8 * abs(x)).all()  # x log2(e) rounds.
    np.testing.assert_array_equal(run(np.float32([0, -88, -1e30, -np.inf, np.nan]))[0], [1, 0, 0, 0, np.nan])


def test_bfloat16_stores_round_to_even(run):
    high = np.arange(0x80, 0x7F80, dtype=np.uint32)[:, None] << 16
    bits = (high + np.uint32([0, 0x7FFF, 0x8000, 0x8001])).ravel()
    x = np.concatenate([bits, bits | 1 << 31, np.uint32([0x7F800000, 0x7F800001, 0xFFFFFFFF])]).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(x)[1].astype(np.float32), x.astype(jnp.bfloat16).astype(np.float32))


def test_scratch_that_cannot_be_allocated_is_an_error(run):
    with pytest.raises(Exception, match="no memory for a kernel's scratch space"):
        run(np.ones(3, np.float32), scratch=bridge.floats(2**58))


def launch_once(task):
    def launch(x):
        return bridge.launch(task, batch=(), tasks=1, cost=1, operands=x, results=(bridge.floats(3),) * 2)

    return jax.device_get(jax.jit(launch)(np.float32([1, 2, 3])))


def test_a_build_that_fails_is_an_error_of_the_call():
    @compiled
    def may_raise(index, x, results, scratch, settings):
        for i in range(0, 3, int(x[0])):
            results[0][i] = 0

    with pytest.raises(Exception, match=r"could not compile .*may_raise.* must not be able to raise"):
        launch_once(may_raise)


@pytest.mark.parametrize("executable", [None, "", "/no/such/python"])
def test_a_build_needs_no_child_process(executable, monkeypatch):
    source = loader.source_of(double)
    expected = codegen.build(source)
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "build", None)
        assert codegen.build_in_child(source) == expected
    monkeypatch.setattr(sys, "executable", executable)
    assert codegen.build_in_child(source) == expected


@pytest.mark.parametrize(
    ("name", "frozen", "is_started"), [("python3", False, True), ("server", False, False), ("python-app", True, False)]
)
def test_a_build_starts_no_program_but_python(name, frozen, is_started, tmp_path, monkeypatch):
    program = tmp_path / name
    program.write_text('#!/bin/sh\ntouch "$0.started"\n')
    program.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    source = loader.source_of(double)
    assert codegen.build_in_child(source) == codegen.build(source)
    assert (tmp_path / f"{name}.started").exists() == is_started


@pytest.fixture
def start_build(tmp_path, monkeypatch):
    """Gives the slot of a slow build."""

    def start():
        monkeypatch.setenv("SNEPPX_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(codegen, "build_in_child", lambda source: time.sleep(0.5) or codegen.build(source))
        return loader.load_task("double", double, double)

    return start


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_the_builds(start_build):
    slot = start_build()
    child = os.fork()
    if child == 0:
        os._exit(0 if slot.task else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("manual", [False, True])
def test_a_program_for_several_devices_is_lowered_only_once_its_tasks_are_built(manual, start_build):
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    x = jax.device_put(np.ones((2, 3), np.float32), jax.NamedSharding(mesh, jax.P("devices")))

    def launch(x):
        results = (bridge.floats(3),) * 2
        return bridge.launch(elementwise, batch=x.shape[:1], tasks=1, cost=1, operands=x, results=results)

    if manual:
        launch = jax.shard_map(launch, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    traced = jax.jit(launch).trace(x)
    slot = start_build()
    traced.lower()
    assert slot.task


def test_a_build_needs_no_thread(start_build, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert start_build().task


def test_ordinary_numba_code_runs_after_a_kernel_has_compiled(tmp_path):
    script = """
import numba, numpy as np, sneppx_jax as sx
sx.ops.softmax(np.ones((2, 40), np.float32), backend="cpu")
print(numba.njit(lambda n: min(max(np.arange(n)[1:].sum(), 0), n * n))(5))
"""
    assert python("-c", script, SNEPPX_CACHE_DIR=str(tmp_path)).split() == ["10"]
