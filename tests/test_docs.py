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


def marked(name):
    """An example that downloads a model runs with the other tests that do."""
    return pytest.param(name, marks=[pytest.mark.peers] * ("HuggingFaceTB/" in EXAMPLES[name]))


@pytest.mark.parametrize("name", [marked(name) for name in EXAMPLES])
def test_example_runs(name):
    with jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[name], name, "exec"), {})
