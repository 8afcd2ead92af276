"""A tiny model of each architecture, and inputs for it."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from summ_ops.models import ARCHITECTURES
from tests.support.recurrent_factories import EOS, make_recurrent_model
from tests.support.transformer_factories import BART_FIELDS, VOCAB_SIZE, randomize_weights

WORD_FIELDS = {"vocab_size": VOCAB_SIZE, "embedding_size": 5, "hidden_size": 6}
POINT_FIELDS = {"embedding_size": 5, "hidden_size": 6}
SYNCHRONOUS_FIELDS = {name: value for name, value in BART_FIELDS.items() if name != "max_position_embeddings"}
LANGUAGE_MODEL_FIELDS = BART_FIELDS | {"max_position_embeddings": 128}
MODELS = {
    "copynet": ("copynet", WORD_FIELDS),
    "ms-pointer": ("ms-pointer", WORD_FIELDS),
    "hull": ("pointer-network", POINT_FIELDS),
    "tour": ("pointer-network", POINT_FIELDS | {"task": "tsp"}),
    "bidirectional-lstm": ("bidirectional-lstm", WORD_FIELDS | {"dropout": 0.0}),
    "bidirectional-transformer": ("bidirectional-transformer", SYNCHRONOUS_FIELDS),
    "language-model": ("language-model", LANGUAGE_MODEL_FIELDS),
    "two-streams": ("language-model", LANGUAGE_MODEL_FIELDS | {"objective": "permuted-lm"}),
    "translator": ("bart-translator", BART_FIELDS | {"source_vocab_size": VOCAB_SIZE + 5, "source_layers": 2}),
}
SEGMENT_FIELDS = {"radius": 2, "kernel_size": 4, "stride": 3, "top_down_layers": 1, "segment_layers": 1}
TOKEN_ID_FIELDS = {"pad_token_id": 1, "eos_token_id": 2, "unk_token_id": 3, "decoder_start_token_id": 2}  # BART's
T5_FIELDS = SYNCHRONOUS_FIELDS | TOKEN_ID_FIELDS | {"d_kv": 5, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
# Adds the models that also have dedicated factories and tests.
GENERATIVE_MODELS = MODELS | {
    "seq2seq": ("seq2seq", WORD_FIELDS),
    "coverage": ("pointer-generator", WORD_FIELDS | {"coverage": True}),
    "coverage-scan": ("pointer-generator", WORD_FIELDS | {"coverage": True, "input_feeding": False}),
    "bart": ("bart", BART_FIELDS),
    "top-down": ("top-down", BART_FIELDS | SEGMENT_FIELDS | {"max_source_positions": 48}),
    "mbart": ("mbart", BART_FIELDS),
    "pegasus": ("pegasus", BART_FIELDS | TOKEN_ID_FIELDS),
    "led": ("led", BART_FIELDS | {"max_source_positions": 48, "attention_window": 4}),
    "t5": ("t5", T5_FIELDS),
    "mt5": ("mt5", T5_FIELDS),
}
HEAD_MODELS = {name: (name, BART_FIELDS) for name in ("bart-classifier", "bart-tagger", "bart-spans")}
parametrize_models = pytest.mark.parametrize("name", MODELS)


def make_model(name, device="cpu", dtype=torch.float64, **fields):
    architecture, defaults = (GENERATIVE_MODELS | HEAD_MODELS)[name]
    model_class = ARCHITECTURES[architecture]
    model = randomize_weights(
        model_class(model_class.config_class(**defaults | fields)), std=0.3 if "d_model" in defaults else 0.6
    )
    if model.reads == "subwords":  # a generated pad token would be masked under teacher forcing
        model.generation_config = model.generation_config.replace(suppress_tokens=[0, 1, 4])
    model.generation_config = model.generation_config.replace(max_new_tokens=9)
    return model.to(device, dtype)


def make_row(model, length):
    """Returns the inputs for one source of `length` tokens, without a batch dimension."""
    generator, eos = torch.Generator().manual_seed(length), torch.tensor([model.config.eos_token_id])

    def sample_words(count):
        return torch.randint(5, VOCAB_SIZE, (count,), generator=generator)

    if model.reads == "points":
        order = torch.randperm(length, generator=generator) + 1
        return {"points": torch.rand(length, 2, generator=generator), "labels": torch.cat([order, eos])}
    inputs = {"input_ids": sample_words(length), "labels": torch.cat([sample_words(1 + length % 5), eos])}
    if model.copies and length:
        inputs["input_ids"][::3] = inputs["labels"][0] = VOCAB_SIZE
    if model.architecture == "ms-pointer":
        inputs["knowledge_ids"] = torch.cat([inputs["labels"][1:-1], inputs["input_ids"][:1]])[: length % 4]
    if getattr(model.config, "streams", None) == "synchronous":
        texts = [torch.cat([sample_words(count), eos]) for count in (length % 7, length % 3)]
        inputs["pseudo_references"] = pad_sequence(texts, padding_value=-100)
    return inputs


def make_batch(model, lengths, *, labels=True):
    rows, device = [make_row(model, length) for length in lengths], next(model.parameters()).device
    padding = {"labels": -100, "pseudo_references": -100, "points": torch.nan}
    inputs = {name: pad_sequence([row[name] for row in rows], True, padding.get(name, 1)) for name in rows[0]}
    if "pseudo_references" in inputs:
        inputs["pseudo_references"] = inputs["pseudo_references"].mT
    inputs["attention_mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {
        name: tensor.to(device)
        for name, tensor in inputs.items()
        if labels or name not in ("labels", "pseudo_references")
    }


def train_model(model, sample_batch, step_count, learning_rate=1e-2):
    """Trains with Adam, warm-up and linear decay, on a new batch in each step."""
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, (step + 1) / 20, 2 - 2 * step / step_count)
        optimizer.zero_grad()
        model(**sample_batch()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
    return model.eval()


def make_early_stopping_model(device, **mode):
    """Returns a low-entropy model whose sources finish, and leave the batch, at different steps."""
    model = make_recurrent_model(device, std=1.5, **mode)
    model.head.vocabulary.bias.detach()[EOS] += 3
    model.generation_config = model.generation_config.replace(
        max_new_tokens=12, min_new_tokens=2, no_repeat_ngram_size=2
    )
    return model
