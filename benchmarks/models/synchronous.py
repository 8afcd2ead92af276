"""Batches and the eager loss for the two synchronous bidirectional models."""

import torch
import torch.nn.functional as F

from benchmarks.harness import inputs
from benchmarks.models import eager_models


def make_batch(row):
    """For training, each source has a reference and two pseudo-references. No id is a special token."""
    B, T, V = row.get_sizes("BTV")
    batch = eager_models.make_text_batch(row, extended=False)
    batch["input_ids"] = batch["input_ids"].where(batch["input_ids"] != 4, 5)
    labels = batch.pop("labels")
    if not row.backward:
        return batch
    texts = torch.randint(5, V, (B, 3, T)).where(labels[:, None] != inputs.IGNORE_INDEX, inputs.IGNORE_INDEX)
    return batch | {"labels": texts[:, 0], "pseudo_references": texts[:, 1:]}


def get_partner_indices(row_count, group_size, device):
    return torch.arange(row_count, device=device).view(-1, 2, group_size).flip(1).flatten()


def create_eager_loss(decode):
    """Wraps `decode(model, input_ids, mask, tokens, partners)`. Only valid reference steps are projected to logits."""

    def compute_loss(model, input_ids, attention_mask, labels, pseudo_references):
        tokens, targets = model.build_streams(labels, pseudo_references)
        tokens = tokens.flatten(0, 1)
        hidden = decode(model, input_ids, attention_mask, tokens, get_partner_indices(len(tokens), 1, tokens.device))
        hidden, targets = hidden.unflatten(0, (-1, 4))[:, ::3], targets[:, ::3]
        valid = targets != inputs.IGNORE_INDEX
        return F.cross_entropy(F.linear(hidden[valid], model.output_weight), targets[valid])

    return compute_loss
