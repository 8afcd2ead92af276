"""The command defers importing torch, and any other program registers every operator on import."""

import os
import subprocess
import sys

import pytest

from tests.support.process import ROOT, run_python

pytestmark = pytest.mark.slow
requires_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")
SCRIPT = """
import sys
from summ_ops.recipes.cli import app, run
for arguments in [[], *([command.name] for command in app.registered_commands)]:
    assert run([*arguments, "--help"]) == 0
assert not {"torch", "numpy", "tokenizers"} & sys.modules.keys()
assert run(["evaluate", sys.argv[1], "--prediction", "source", "--metric", "accuracy"]) == 0
assert "torch" not in sys.modules

import summ_ops
from summ_ops import *
assert window_attention is summ_ops.ops.attention.window_attention and nn.CopyHead
assert not hasattr(summ_ops, "missing")
"""


def run_interpreter(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@requires_lazy_imports
def test_help_and_column_scoring_do_not_import_torch(tmp_path, write_jsonl):
    (tmp_path / "summ-ops").write_text(SCRIPT)
    assert "accuracy" in run_interpreter(tmp_path / "summ-ops", write_jsonl([("a", "a")])).stdout


@requires_lazy_imports
def test_module_help_does_not_import_torch():
    imports = run_interpreter("-X", "importtime", "-m", "summ_ops", "train", "--help").stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "summ_ops.recipes.cli" in imported
    assert "torch" not in imported


def test_eager_imports_need_no_optional_dependency_or_extension_builder():
    """Before Python 3.15, every import in `__lazy_modules__` is eager."""
    script = """
import sys
if sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("summ_ops"))
import summ_ops.recipes.cli
assert "summ_ops.recipes.training.api" in sys.modules
optional = {"accelerate", "pyarrow", "rouge_score", "sacrebleu", "scipy", "simplemma", "tensorboard", "transformers"}
assert not (imported := {*optional, "torch.utils.cpp_extension"} & sys.modules.keys()), imported
"""
    run_interpreter("-c", script)


@pytest.mark.parametrize("imports", ["summ_ops, torch", "torch, summ_ops"])
def test_import_registers_operators_without_slow_modules(imports):
    result = run_python(f"""
import sys, {imports}
assert torch.ops.summ_ops.copy_loss.default and torch.ops.summ_ops.segment_pool.default
assert set(summ_ops.__all__) <= vars(summ_ops).keys()
assert not {{"torch._dynamo", "sympy", "triton", "typer", "tokenizers", "summ_ops.kernels.native"}} & sys.modules.keys()
""")
    assert result.returncode == 0, result.stderr


def test_gc_freezes_imports_only_in_standalone_process(write_jsonl):
    pytest.importorskip("rouge_score")
    script = """
import gc, sys
from summ_ops.recipes.cli import StandaloneProcess, run
arguments = ["evaluate", sys.argv[1], "--prediction", "source"]
assert run(arguments) == 0 and not gc.get_freeze_count()
assert run(arguments, process=StandaloneProcess()) == 0 and gc.isenabled()
stemmer = sys.modules["nltk"].PorterStemmer
assert not any(tracked is stemmer for tracked in gc.get_objects())
"""
    run_interpreter("-c", script, write_jsonl([("a", "a")]))
