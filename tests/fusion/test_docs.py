import re
from pathlib import Path

import pytest


def test_kernel_guide_examples_run():
    guide = (Path(__file__).parents[2] / "docs/kernels.md").read_text(encoding="utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, flags=re.DOTALL)), namespace)
    is_covered = (namespace["low"] <= namespace["target"]) & (namespace["target"] <= namespace["high"])
    assert is_covered.float().mean().item() == pytest.approx(0.9, abs=0.03)
    assert namespace["scores"]["coverage90"].item() == pytest.approx(
        is_covered.float().mean().item(), abs=1e-3
    )
    assert namespace["ours"].item() == pytest.approx(namespace["drop_in"].item(), rel=1e-5)
    assert namespace["steady"].std().item() < 0.7 * namespace["frames"].std().item()
    assert namespace["volume"][0, 20, 15, 8] > 0 > namespace["volume"][0, 20, 15, 12]
