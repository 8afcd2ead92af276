import math

import numpy as np
import pytest

from summ_ops.recipes.data.batching import BatchSampler, batch_by_token_budget, split_microbatches

LENGTHS = np.random.default_rng(0).integers([20, 3], [400, 30], (5_001, 2))


def count_padded_tokens(rows):
    return len(rows) * LENGTHS[rows].max(0)


@pytest.mark.parametrize(("max_rows", "max_tokens"), [(16, 0), (10**9, 3_000)])
def test_epoch_has_every_example_once_and_little_padding(max_rows, max_tokens):
    batches = BatchSampler(LENGTHS, max_rows, max_tokens)

    def list_batches(seed, epoch, skip=0):
        return [batch.tolist() for batch in batches.iterate_epoch(seed, epoch, skip=skip)]

    assert sorted(row for batch in list_batches(0, 0) for row in batch) == list(range(len(LENGTHS)))
    assert list_batches(1, 0) != list_batches(0, 0) == list_batches(0, 0) != list_batches(0, 1)
    assert list_batches(0, 1, skip=7) == list_batches(0, 1)[7:]
    assert len(list_batches(0, 0)) == len(list_batches(3, 5)) == len(batches)
    assert all(
        len(batch) <= max_rows and count_padded_tokens(batch).sum() <= (max_tokens or math.inf)
        for batch in list_batches(3, 5)
    )
    assert sum(map(count_padded_tokens, list_batches(0, 0))).sum() < 1.1 * LENGTHS.sum()
    assert len(batches) <= 1.2 * max(len(LENGTHS) / max_rows, LENGTHS.sum() / (max_tokens or math.inf))


def test_microbatches_partition_batch_within_token_limit():
    microbatches = split_microbatches(np.arange(40), LENGTHS, 300)
    assert sorted(np.concatenate(microbatches)) == list(range(40))
    assert all(len(microbatch) == 1 or count_padded_tokens(microbatch).sum() <= 300 for microbatch in microbatches)
    assert split_microbatches(np.arange(0), LENGTHS, 300) == []


def test_batch_by_token_budget():
    batches = batch_by_token_budget([1, 50, 5, 4, 1, 1, 1], max_tokens=10, max_rows=3)
    assert list(batches) == [[1], [2, 3], [0, 4, 5], [6]]
