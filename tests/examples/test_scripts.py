"""The scripts in examples/, at tiny size."""

import pytest

from summ_ops.models import ARCHITECTURES, load_model

pytestmark = pytest.mark.slow


def test_headlines(run_example, tmp_path):
    assert "rouge1" in run_example("headlines.py", tmp_path / "out", "--steps", 3, "--rows", 50).out
    assert "发布会" in "".join(filter(lambda c: c > "\u4e00", (tmp_path / "out" / "copied.html").read_text("utf-8")))


def test_long_run(run_example, tmp_path):
    run_example("long_run.py", tmp_path, "--steps", 3)
    assert load_model(tmp_path / "best").config.coverage
    assert "at the limit already" in run_example("long_run.py", tmp_path, "--steps", 3).err


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_loop(run_example, architecture):
    first, last = (
        float(line.split()[-1])
        for line in run_example("training_loop.py", architecture, "--steps", 25).out.splitlines()
    )
    assert last < first
