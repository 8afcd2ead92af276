import json
import re

import pytest
import torch

from summ_ops.integrations import from_pretrained
from tests.support.hf_factories import make_hf_model, make_tokenizer, record_operators

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "window"), [("t5", []), ("bart", ["--radius", 4, "--source-tokens", 64])])
def test_hugging_face(family, window, run_example, tmp_path):
    make_hf_model(family, torch.float32).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    sources = [[f"w{i}" for i in row] for row in torch.randint(4, 24, (20, 60)).tolist()]
    lines = [json.dumps({"source": " ".join(words), "target": "w7 w8 w9"}) for words in sources]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))

    files = tmp_path / "base", tmp_path / "pairs.jsonl", "--out", tmp_path / "out"
    output = run_example(
        "hugging_face.py", *files, "--steps", 6, "--learning-rate", 0.03, "--target-tokens", 8, *window
    ).out
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", output))
    assert after < before
    assert "summary:" in output
    with record_operators() as operators:
        from_pretrained(tmp_path / "out").generate(torch.tensor([[4, 5, 6]]), max_new_tokens=1)
    assert set(operators) == {"copy_log_probs", *(["attention"] if window else [])}


def test_own_model(run_example):
    output = run_example("own_model.py", "--steps", 150).out
    assert int(re.search(r"names copied in order: (\d+)%", output)[1]) > 80
