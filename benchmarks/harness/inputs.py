"""Random batches with the statistics of text."""

import torch

IGNORE_INDEX = -100


def make_length_mask(batch_size, length, ragged):
    """Returns a mask whose lengths are evenly spaced from `length / 4` to `length`, or None unless `ragged`."""
    if not ragged:
        return None
    lengths = torch.linspace(length, length / 4, batch_size).ceil()
    return torch.arange(length) < lengths[torch.randperm(batch_size), None]


def count_valid(mask, total):
    return total if mask is None else int(mask.sum())


def make_source_ids(B, S, V, mask, *, extended=True):
    """Returns ids that exclude the special tokens. If `extended`, every twentieth id is out of vocabulary."""
    ids = torch.randint(4, V, (B, S))
    if extended:
        ids[:, ::20] = V + torch.arange(ids[:, ::20].shape[1])
    return ids if mask is None else ids.masked_fill(~mask, 1)


def make_target_ids(source_ids, T, V, ragged):
    """Half of the ids are copied from the first quarter of the source, which is never padding."""
    B, S = source_ids.shape
    copied = source_ids.gather(1, torch.randint(max(S // 4, 1), (B, T)))
    ids = torch.where(torch.rand(B, T) < 0.5, copied, torch.randint(4, V, (B, T)))
    return ids.masked_fill(~make_length_mask(B, T, ragged), IGNORE_INDEX) if ragged else ids


def make_copy_batch(B, T, S, V, ragged):
    """Returns the arguments that `copy_loss` and `CopyHead` share, and the number of valid targets."""
    mask = make_length_mask(B, S, ragged)
    sources = make_source_ids(B, S, V, mask)
    targets = make_target_ids(sources, T, V, ragged)
    batch = {"copy_scores": torch.randn(B, T, S), "source_ids": sources, "target_ids": targets, "source_mask": mask}
    return batch, int((targets != IGNORE_INDEX).sum())


@torch.no_grad()
def sharpen_attention(attention):
    """Makes an untrained `PointerAttention` resemble a trained one: low entropy, and a nonzero coverage weight."""
    attention.score_weight.mul_(8)
    if attention.coverage_weight is not None:
        attention.coverage_weight.normal_()
