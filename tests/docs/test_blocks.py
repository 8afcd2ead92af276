"""The code in the manual runs."""

import huggingface_hub.constants
import pytest

from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from tests.docs.files import PAIRS
from tests.docs.page_runner import run_page
from tests.docs.pages import PAGES, Page

pytestmark = pytest.mark.slow

PAGES_THAT_COMPILE = {"deployment.md"}


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bart")
    train("bart", PAIRS, directory, limits=Limits(max_steps=1), hidden_size=32, layers=3, device="cpu")
    (directory / "training_state.pt").unlink()  # a model on the Hub has none
    return directory


@pytest.fixture(autouse=True)
def _work_offline_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.thorough] * (page.path.name in PAGES_THAT_COMPILE))
        for page in PAGES
        if page.list_blocks()
    ],
    ids=str,
)
def test_page_examples_run(page, bart):
    run_page(page, bart)


@pytest.mark.parametrize(
    ("language", "code", "message"),
    [
        ("", "print(1)", "label the block"),
        ("ruby", "puts 1", "label the block"),
        ("python", "import summ_ops; summ_ops.pointer", "no attribute 'pointer'"),
        ("sh", "summ-ops translate model new.csv", "no command translate"),
        ("sh", "summ-ops summarize never-trained new.csv", "no checkpoint directory"),
        ("sh", "summ-ops train seq2seq train.csv \\\n  --out model --layers 2", "--layers does not apply"),
        ("sh", "SUMM_OPS_BACKEND=opencl summ-ops info", "no backend opencl"),
        ("sh", "torchrun --processes 8 -m summ_ops train ...", "torchrun has no option --processes"),
        ("sh", "accelerate launch -m summ_ops train ... --num-beams 2", "train has no option --num-beams"),
        ("sh", "cd summ_ops && make deploy", "no target deploy"),
        ("sh", "pytest tests/test_nothing.py", "no tests at"),
        ("sh", "pytest -m quick", "no marker quick"),
        ("sh", "python examples/own_model.py --epochs 3", "has no option --epochs"),
        ("sh", "pip install '.[train,plots]'", "no extra plots"),
        ("sh", "pip install 'summ_ops[train]'", "not on PyPI"),
        ("sh", "conda install summ_ops", "does not know the program conda"),
        ("toml", "batch-rows = 8", "no option 'batch-rows'"),
        ("json", "{'source': 1}", "double quotes"),
        ("text", "summ-ops explain MODEL [--svg FILE]", "explain has no option --svg"),
    ],
)
def test_a_wrong_block_is_caught(language, code, message, bart, tmp_path):
    (tmp_path / "page.md").write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises((AssertionError, AttributeError, ValueError), match=message):
        run_page(Page(tmp_path / "page.md"), bart)
