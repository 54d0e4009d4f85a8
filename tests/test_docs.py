"""Every Python example in the README and the manual runs."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name):
    with jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[name], name, "exec"), {})
