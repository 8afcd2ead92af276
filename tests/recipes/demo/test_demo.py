import re

import pytest

from summ_ops.recipes.demo import timing


@pytest.mark.slow
def test_demo(run_cli, monkeypatch):
    for name, size in {"B": 2, "T": 3, "S": 9, "A": 8, "E": 8, "V": 50, "_SECONDS_PER_TIMING": 0}.items():
        monkeypatch.setattr(timing, name, size)
    result = run_cli("demo")
    assert result.exit_code == 0
    assert "generated sentences" in result.stdout
    for op in ("pointer_attention", "copy_loss", "copy_log_probs"):
        assert float(re.search(rf"^{op} .*x +(\S+)", result.stdout, re.MULTILINE)[1]) < 1e-4
    assert int(re.search(r"(\d+) of 200", result.stdout)[1]) >= 190
