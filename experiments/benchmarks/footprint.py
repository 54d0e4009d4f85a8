"""Start-up time and peak memory, each in a new process."""

import os
import subprocess
import sys
import tempfile
import time

FIRST_RESULT = """
import jax.numpy as jnp, sneppx_jax as sx
q = jnp.ones((1, 256, 8, 64))
sx.ops.attention(q, q, q, causal=True, backend="cpu").block_until_ready()
"""

LONG_ATTENTION = """
import jax, numpy as np, sneppx_jax as sx
q, k, v = (jax.device_put(np.random.default_rng(i).standard_normal((1, 16384, 8, 64), np.float32)) for i in range(3))
loss = lambda *x: sx.ops.attention(*x, causal=True, backend="cpu").sum()
jax.block_until_ready(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(q, k, v))
"""


def measure(name: str, script: str, cache: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"SNEPPX_CACHE_DIR": cache})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{name:<68} {time.perf_counter() - start:5.1f} s, peak {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name, script in (("first result", FIRST_RESULT), ("8 x 16,384 x 64 with backward", LONG_ATTENTION)):
            for state in ("compiling", "warm cache"):
                measure(f"attention, {name}, {state}", script, cache)


if __name__ == "__main__":
    main()
