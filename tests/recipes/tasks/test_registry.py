"""A new architecture needs its model file, its config file and one registry line, and no change to the recipes."""

import dataclasses
import json
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from summ_ops.decoding import Prediction
from summ_ops.models import ARCHITECTURES, Model, ModelConfig, ModelOutput, load_model
from summ_ops.models.base import compute_masked_mean
from summ_ops.models.stepping import RecurrentDecoder
from summ_ops.recipes.checkpoint import load_training_state
from summ_ops.recipes.cli import config_file
from summ_ops.recipes.tasks.registry import get_task
from tests.support.training_runs import ANIMALS, parse_output_rows

DEFAULT_CONFIG = "hidden-size = 16\nlearning-rate = 0.05\nlabel-smoothing = 0.01\nmax-steps = 60\n"


class EncodedSources(NamedTuple):
    means: Tensor  # [B,1,H]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BagOfWordsConfig(ModelConfig):
    hidden_size: int = 32
    layers: int = 2  # an option that no other word-level model has


@dataclasses.dataclass(frozen=True, kw_only=True)
class BagOfSubwordsConfig(BagOfWordsConfig):
    eos_token_id: int = 2  # the subword tokenizer's special tokens are BART's
    unk_token_id: int = 3


class BagOfWords(Model):
    """Predicts each token from the previous token and the mean of the source embeddings."""

    architecture, config_class = "bag-of-words", BagOfWordsConfig
    copies, reads = False, "words"

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(nn.Linear(config.hidden_size, config.hidden_size) for _ in range(config.layers))
        self.head = nn.Linear(config.hidden_size, config.vocab_size)

    def encode_sources(self, input_ids, source_mask):
        weights = source_mask / source_mask.sum(1, keepdim=True).clamp(min=1)
        return EncodedSources(weights[:, None] @ self.embedding(input_ids))

    def compute_logits(self, tokens, means):
        hidden = self.embedding(tokens) + means
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)

    def forward(self, input_ids, attention_mask=None, labels=None, label_smoothing=0.0):
        sources = self.encode_sources(input_ids, self.get_source_mask(input_ids, attention_mask))
        logits = self.compute_logits(self.get_decoder_input_ids(input_ids, labels, None), sources.means)
        losses = nn.functional.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=label_smoothing)
        return ModelOutput.from_loss(compute_masked_mean(losses, labels >= 0))

    def start_decoding(self, input_ids, source_mask, max_steps):
        def decode_step(tokens, sources, state):
            means = sources.means.repeat_interleave(len(tokens) // len(sources.means), 0)
            return Prediction(self.compute_logits(tokens, means)), state

        return RecurrentDecoder(decode_step, self.encode_sources(input_ids, source_mask), [])


class BagOfSubwords(BagOfWords):
    architecture, config_class, reads = "bag-of-subwords", BagOfSubwordsConfig, "subwords"


@pytest.mark.parametrize("model_class", [BagOfWords, BagOfSubwords])
def test_a_new_architecture_trains_resumes_and_summarizes(
    run_cli, run_cli_checked, write_jsonl, monkeypatch, tmp_path, model_class
):
    name, directory = model_class.architecture, tmp_path / "model"
    monkeypatch.setitem(ARCHITECTURES, name, model_class)
    monkeypatch.setattr(config_file, "CONFIG_DIRECTORY", tmp_path)
    (tmp_path / f"{name}.toml").write_text(DEFAULT_CONFIG)
    rows = write_jsonl([(f"we saw the {animal}", animal) for animal in ANIMALS] * 4)

    assert (
        f"--pooling does not apply to {name}"
        in run_cli("train", name, rows, "--out", directory, "--pooling", "average").stderr
    )
    run_cli_checked("train", name, rows, "--out", directory, "--config", name, "--layers", 1, "--device", "cpu")
    run_cli_checked("train", name, rows, "--out", directory, "--resume", "--max-steps", 62, "--device", "cpu")
    model = load_model(directory)
    assert (type(model), model.config.hidden_size, model.config.layers) == (model_class, 16, 1)
    assert load_training_state(directory).step == 62
    assert [row["summary"] for row in parse_output_rows(run_cli("summarize", directory, rows))] == ANIMALS * 4
    assert json.loads(run_cli_checked("evaluate", rows, "--model", directory, "--json").stdout)["rouge1"] == 100


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_has_a_task_with_valid_defaults(name):
    task = get_task(ARCHITECTURES[name])
    assert task.model_class is ARCHITECTURES[name]
    for device, row_count in ("cpu", 10), ("cpu", 10**6), ("cuda", 10**4), ("cuda", 10**6):
        assert task.get_default_settings(torch.device(device), row_count).learning_rate > 0
