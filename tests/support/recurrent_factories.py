"""Tiny `Seq2Seq` and `PointerGenerator` models in every configuration, and batches for them."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from summ_ops.models import ARCHITECTURES

UNK, PAD, START, EOS = range(4)
VOCAB_SIZE = 12

parametrize_modes = pytest.mark.parametrize(
    "mode",
    [
        pytest.param(fields | {"input_feeding": input_feeding}, id=f"{name}-{'feeding' if input_feeding else 'scan'}")
        for name, fields in {
            "seq2seq": {"architecture": "seq2seq"},
            "pointer": {},
            "coverage": {"coverage": True, "coverage_loss_weight": 0.7},
        }.items()
        for input_feeding in (True, False)
    ],
)


def make_recurrent_model(device="cpu", dtype=torch.float64, *, architecture="pointer-generator", std=0.5, **fields):
    """The weights are large and random, so that every term of the equations affects the output."""
    torch.manual_seed(0)
    model_class = ARCHITECTURES[architecture]
    model = model_class(model_class.config_class(vocab_size=VOCAB_SIZE, embedding_size=5, hidden_size=6, **fields))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return model.to(device, dtype)


def make_example(model, source_length, target_length):
    """Returns a source and a target. For a model that copies, both contain an out-of-vocabulary word."""
    generator = torch.Generator().manual_seed(100 * source_length + target_length)
    source, target = (
        torch.randint(4, VOCAB_SIZE, (length,), generator=generator) for length in (source_length, target_length)
    )
    if model.copies and source_length:
        source[::3] = target[0] = VOCAB_SIZE
    target[-1] = EOS
    return source, target


def collate_examples(examples, device="cpu", side="right"):
    sources, targets = zip(*examples, strict=True)
    input_ids = pad_sequence(list(sources), batch_first=True, padding_value=PAD, padding_side=side).to(device)
    labels = pad_sequence(list(targets), batch_first=True, padding_value=-100).to(device)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long(), "labels": labels}


def compute_gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))
