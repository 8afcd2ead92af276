"""Translation through a new source encoder."""

import torch

from summ_ops.models import load_model
from summ_ops.recipes import Predictor


def test_translation_trains_a_new_encoder_and_then_everything(bart, run_cli_checked, run_cli, write_jsonl, tmp_path):
    data, model = write_jsonl([("die Katze saß", "the cat sat"), ("der Hund lief", "the dog ran")] * 4), tmp_path / "m"
    flags = "--task", "translation", "--max-steps", 8, "--layers", 2, "--vocab-size", 280
    run_cli_checked("train", bart, data, "--out", model, *flags)
    before, first, last = (
        load_model(directory).state_dict() for directory in (bart, model / "stages" / "new-encoder", model)
    )
    changed_names = [[name for name in before if not torch.equal(before[name], after[name])] for after in (first, last)]
    assert len(changed_names[0]) == 4
    assert set(before) - set(changed_names[1]) == {"logits_bias"}
    predictor = Predictor.from_pretrained(model)
    assert (len(predictor.tokenizer), len(predictor.model.source_encoder.layers)) == (280, 2)
    half = "die Katze saß. " * 100
    full, partial = predictor.summarize(
        [half * 2, half], max_source_tokens=len(next(predictor.tokenizer.encode([half])).ids) + 2
    )
    assert len(full.text) > 1.5 * len(partial.text) > 0
    assert "bleu" in run_cli_checked("evaluate", data, "--model", model).stdout
    assert (
        "starts from a trained BART"
        in run_cli("train", "bart", data, "--task", "translation", "--out", tmp_path / "n").stderr
    )
