"""The pretraining objectives."""

import signal

import pytest
from torch.testing import assert_close

from summ_ops.models import load_model
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.training.trainer import Trainer
from tests.support.training_runs import TINY_SUBWORD_FLAGS, parse_output_rows

PAIRS = generate_pairs(30)


@pytest.mark.slow
@pytest.mark.parametrize("continued", [False, True], ids=["new", "continued"])
@pytest.mark.parametrize(
    "objective", ["denoising", "masked-seq2seq", "language-model", "permuted-lm", "masked-lm", "multitask-masked-lm"]
)
def test_pretraining_and_then_fine_tuning(objective, continued, bart, run_cli_checked, write_jsonl, tmp_path):
    text, model = tmp_path / "text.txt", tmp_path / "m"
    text.write_text("The old cat sat. The big dog ran!\n" * 40)
    arguments = [bart] if continued else ["bart", *TINY_SUBWORD_FLAGS]
    options = "--objective", objective, "--max-steps", 25, "--max-source-tokens", 40, "--learning-rate", 0.02
    result = run_cli_checked("pretrain", arguments[0], text, "--out", model, "--valid", text, *options, *arguments[1:])
    validation_loss = float(result.stderr.rpartition("validation loss ")[2][:5])
    assert validation_loss < 3.5  # a uniform guess over 260 tokens has a loss of 5.6
    assert load_model(model).architecture == (
        "bart" if objective in ("denoising", "masked-seq2seq") else "language-model"
    )
    run_cli_checked("train", model, write_jsonl(PAIRS[:4]), "--out", tmp_path / "tuned", "--max-steps", 1)
    assert len(parse_output_rows(run_cli_checked("summarize", tmp_path / "tuned", "--text", "The cat sat."))) == 1


def test_pretraining_resumes_with_the_same_noise(run_cli_checked, run_cli, tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(source for source, _ in PAIRS))
    options = "--max-steps", 6, "--max-source-tokens", 64, "--noise", "rotation,deletion", "--valid", text
    options += tuple(TINY_SUBWORD_FLAGS)
    run_cli_checked("pretrain", "bart", text, "--out", tmp_path / "uninterrupted", *options)

    def interrupt_step(trainer, batch, run_step=Trainer._run_step):
        if trainer.step == 2:
            signal.raise_signal(signal.SIGINT)
        return run_step(trainer, batch)

    monkeypatch.setattr(Trainer, "_run_step", interrupt_step)
    assert run_cli("pretrain", "bart", text, "--out", tmp_path / "interrupted", *options).exit_code != 0
    run_cli_checked("pretrain", "bart", text, "--out", tmp_path / "interrupted", "--resume")
    actual, expected = (load_model(tmp_path / name).state_dict() for name in ("interrupted", "uninterrupted"))
    assert_close(actual, expected, rtol=0, atol=0)

    for flags, message in [
        (["--noise", "static"], "no 'static'"),
        (["--noise", "rotation", "--noise-ratio", 0.5], "--noise-ratio does not apply"),
        (["--objective", "masked-lm", "--noise", "masking"], "--noise does not apply to the masked-lm objective"),
    ]:
        assert message in run_cli("pretrain", "bart", text, "--out", tmp_path / "other", *flags).stderr
    assert "does not apply to copynet" in run_cli("pretrain", "copynet", text, "--out", tmp_path / "other").stderr
