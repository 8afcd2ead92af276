"""Training through a graph for each length bucket. Without a GPU, a recording stands in for each graph."""

import math
import random
import signal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from summ_ops.models.common import selective_read
from summ_ops.recipes import checkpoint
from summ_ops.recipes.data.batching import BatchSampler
from summ_ops.recipes.tasks.bidirectional import BidirectionalTask
from summ_ops.recipes.training import graphs, train_step
from summ_ops.recipes.training.buckets import choose_buckets, find_bucket, round_shape
from tests.support.gpu import HAS_GPU
from tests.support.recording import RecordingPool
from tests.support.training_runs import (
    are_tensors_equal,
    call_after_step,
    read_metrics,
    train_tiny_model,
)


def make_texts(count, column_count=2):
    """Sources of 1 to 30 words, and targets and further columns that are taken from them."""
    generator = random.Random(0)
    sources = [generator.choices("abcdefghijklmnop", k=generator.randint(1, 30)) for _ in range(count)]
    return [
        (" ".join(words), *(" ".join(words[: generator.randint(1, 4)]) for _ in range(column_count - 1)))
        for words in sources
    ]


def make_tours(count):
    generator = np.random.default_rng(0)
    sizes = generator.integers(3, 7, count)
    return [(" ".join(map(str, generator.random(2 * n))), " ".join(map(str, [*range(1, n + 1), 1]))) for n in sizes]


TEXTS = make_texts(21)  # three batches, and the last has padding rows
SUBWORDS = {"vocab_size": 280, "layers": 2}
ARCHITECTURES = {
    "pointer-generator": {"label_smoothing": 0.1},
    "seq2seq": {"input_feeding": False},
    "copynet": {},
    "ms-pointer": {"pairs": make_texts(21, 3)},
    "pointer-network": {"pairs": make_tours(21), "task": "tsp"},
    "bidirectional-lstm": SUBWORDS | {"strategy": "left-to-right"},
}
OPTIMIZERS = {
    "adam": {"weight_decay": 0.1},
    "sgd": {"optimizer": "sgd", "learning_rate": 0.3, "weight_decay": 0.1},
    "adagrad": {"optimizer": "adagrad", "learning_rate": 0.1, "weight_decay": 0.1},
}


@pytest.fixture
def run_training(device, monkeypatch, tmp_path):
    """Returns a function that trains, with or without graphs, and gives the saved state and the replay count."""
    replays = []

    class CountingPool(train_step.GraphPool if HAS_GPU else RecordingPool):
        def capture_graph(self, step):
            replay = super().capture_graph(step)
            return lambda: replays.append(replay())

    monkeypatch.setattr(train_step, "GraphPool", CountingPool)
    monkeypatch.setattr(train_step, "MAX_TRAINING_BUCKETS", 2)
    monkeypatch.setattr(train_step, "MAX_VALIDATION_BUCKETS", 1)
    monkeypatch.setattr(selective_read, "_can_gather_matches", lambda _: False)  # as on a GPU
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def train_once(name, steps=3, *, use_graphs=True, **options):
        replays.clear()
        monkeypatch.setattr(train_step, "can_capture_graph", lambda _: use_graphs)
        options = {"pairs": TEXTS, "device": device, "mixed_precision": "no"} | options
        return train_tiny_model(tmp_path / name, steps, **options), len(replays)

    return train_once


def get_metrics(directory):
    return [
        {k: v for k, v in record.items() if k not in ("time", "tokens_per_second")}
        for record in read_metrics(directory)
    ]


def assert_graph_matches_eager(run_training, tmp_path, **options):
    """The eager run has no padding beyond the longest row's."""
    options |= {} if options.get("task") else {"dropout": 0.0}
    options["valid"] = options.get("pairs", TEXTS)[:9]
    expected, _ = run_training("eager", use_graphs=False, **options)
    actual, replay_count = run_training("graph", **options)
    assert replay_count == 3 + 2
    assert_close(actual.weights, expected.weights)
    assert_close(actual.optimizer, expected.optimizer)
    assert_close(get_metrics(tmp_path / "graph"), get_metrics(tmp_path / "eager"), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_padded_replays_match_eager_steps(run_training, tmp_path, architecture):
    """SGD's update is linear in the gradient, so this compares the gradients."""
    assert_graph_matches_eager(
        run_training, tmp_path, model_source=architecture, **ARCHITECTURES[architecture], **OPTIMIZERS["sgd"]
    )


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_every_optimizer_is_captured(run_training, tmp_path, optimizer):
    """No batch needs padding, since Adam would amplify the rounding of a gradient that is nearly zero."""
    pairs = [(" ".join(words[:16]), words[0]) for words in ((source.split() * 16) for source, _ in make_texts(24))]
    assert_graph_matches_eager(run_training, tmp_path, pairs=pairs, **OPTIMIZERS[optimizer])


def test_pseudo_references_are_padded_to_a_bucket(run_training, tmp_path, monkeypatch):
    monkeypatch.setattr(BidirectionalTask, "get_default_strategy", lambda *_: "synchronous")
    options = SUBWORDS | OPTIMIZERS["sgd"]
    assert_graph_matches_eager(
        run_training, tmp_path, model_source="bidirectional-lstm", pairs=make_texts(21, 4), **options
    )


@pytest.mark.parametrize(
    ("optimizer", "precision"), [("adam", "bf16"), ("adam", "fp16"), ("adagrad", "fp16"), ("sgd", "no")]
)
def test_a_resumed_run_has_the_same_weights(run_training, monkeypatch, optimizer, precision):
    options = OPTIMIZERS[optimizer] | {"mixed_precision": precision, "dropout": 0.3}
    expected, _ = run_training("uninterrupted", 4, **options)
    call_after_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run_training("resumed", 4, **options)
    actual, _ = run_training("resumed", 4, resume=True, **options)
    assert are_tensors_equal(actual.weights, expected.weights)
    assert actual.loss_scale == expected.loss_scale


def test_a_batch_that_fits_no_bucket_runs_eagerly(run_training, monkeypatch):
    options = OPTIMIZERS["sgd"] | {"dropout": 0.0}
    expected, _ = run_training("eager", use_graphs=False, **options)
    monkeypatch.setattr(graphs, "choose_buckets", lambda *_: [(8, 16, 5)])
    actual, replay_count = run_training("graph", **options)
    assert 0 < replay_count < 3
    assert_close(actual.weights, expected.weights)


def test_a_queued_non_finite_update_names_its_batch_and_is_not_saved(run_training, monkeypatch, tmp_path):
    call_after_step(monkeypatch, 4, lambda trainer: trainer.model.output.weight.data.fill_(math.nan))
    with pytest.raises(FloatingPointError, match=r"at step 5, .* keeps step 3"):
        run_training("run", 20, save_every=3)
    state = checkpoint.load_training_state(tmp_path / "run")
    assert state.step == 3
    assert all(weight.isfinite().all() for weight in state.weights.values())
    lengths = np.array([[len(source.split()), len(target.split()) + 1] for source, target in TEXTS])
    rows = list(BatchSampler(lengths, 8).iterate_epoch(0, 1))[1]
    assert read_metrics(tmp_path / "run")[-1]["non_finite"] == [f"row {row + 1}" for row in sorted(rows)]


@pytest.mark.parametrize(("max_rows", "max_tokens"), [(32, 0), (10**9, 4_000)])
def test_a_few_buckets_hold_every_batch_with_little_padding(max_rows, max_tokens):
    lengths = np.random.default_rng(0).integers([20, 3], [400, 30], (10_000, 2))
    shapes = [
        (len(rows), *lengths[rows].max(0).tolist())
        for rows in BatchSampler(lengths, max_rows, max_tokens).iterate_epoch(0, 0)
    ]
    buckets = choose_buckets(shapes, 16)
    assert len(buckets) <= 16
    assert buckets == [round_shape(bucket) for bucket in buckets]
    padded = np.array([find_bucket(buckets, shape) for shape in shapes])
    assert (padded >= shapes).all()
    assert padded.prod(1).sum() < 1.5 * np.prod(shapes, 1).sum()


def test_batches_of_one_shape_have_one_bucket():
    assert choose_buckets([(128, 5, 7)] * 500 + [(3, 5, 7)], 16) == [(128, 16, 7)]
