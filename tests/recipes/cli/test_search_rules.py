"""The token rules of `generate`, through `Summarizer` and the commands."""

import pytest

from summ_ops.recipes import Summarizer


@pytest.mark.parametrize(("name", "value"), [("repetition_penalty", 1e-9), ("encoder_no_repeat_ngram_size", 1)])
def test_the_command_and_summarizer_apply_the_option(run_cli_checked, copying_model, unseen_pairs, name, value):
    summarizer, source = Summarizer.from_pretrained(copying_model, device="cpu"), unseen_pairs[0][0]
    (summary,) = summarizer.summarize([source], **{name: value})
    assert summary.text != summarizer.summarize([source])[0].text
    result = run_cli_checked("summarize", copying_model, "--text", source, f"--{name.replace('_', '-')}", value)
    assert summary.text in result.stdout
