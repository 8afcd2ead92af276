"""`Summarizer` and the commands load int8 weights."""

import json

import pytest
import torch

from summ_ops.models import load_model
from summ_ops.nn.int8 import Int8Embedding
from summ_ops.recipes import Summarizer
from tests.support.family_factories import make_hf_model, make_hf_tokenizer

pytest.importorskip("transformers")

TEXT = "the cat sat on the mat."
SEARCH_ARGUMENTS = ("--dtype", "int8", "--max-new-tokens", 6)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Returns a directory, and the summary that its int8 model generates."""
    directory, tokenizer = tmp_path_factory.mktemp("t5"), make_hf_tokenizer("T5Tokenizer")
    make_hf_model("flan-t5", vocab_size=len(tokenizer)).save_pretrained(directory), tokenizer.save_pretrained(directory)
    (ids,) = load_model(directory, dtype="int8").generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=6)
    return directory, tokenizer.decode(ids, skip_special_tokens=True).strip()


def test_the_default_device_is_the_cpu(checkpoint, monkeypatch):
    directory, expected = checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        summarizer = Summarizer.from_pretrained(directory, dtype="int8")
    assert isinstance(summarizer.model.embedding, Int8Embedding)
    assert summarizer.summarize(TEXT, max_new_tokens=6)[0].text == expected


@pytest.mark.slow
def test_commands_take_int8(checkpoint, run_cli_checked, write_jsonl):
    directory, expected = checkpoint
    output = run_cli_checked("summarize", directory, "--text", TEXT, *SEARCH_ARGUMENTS).stdout
    assert json.loads(output)["summary"] == expected
    output = run_cli_checked(
        "evaluate", write_jsonl([(TEXT, expected)]), "--model", directory, *SEARCH_ARGUMENTS
    ).stdout
    assert "100" in output
