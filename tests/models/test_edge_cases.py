"""Seeded property tests of every architecture on edge cases: empty rows, irregular padding, strides and threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import ARCHITECTURES
from summ_ops.models.bart import BartBase
from tests.support.model_factories import GENERATIVE_MODELS, HEAD_MODELS, make_batch, make_model
from tests.support.recurrent_factories import compute_gradients
from tests.support.transformer_factories import EOS, VOCAB_SIZE

parametrize_generative_models = pytest.mark.parametrize("name", GENERATIVE_MODELS)
parametrize_architectures = pytest.mark.parametrize("name", GENERATIVE_MODELS | HEAD_MODELS)
SEEDS = range(4)


def make_training_batch(model, lengths):
    inputs = make_batch(model, lengths)
    if model.architecture in HEAD_MODELS:
        inputs["input_ids"][:, 0], inputs["attention_mask"][:, 0] = EOS, True
        labels = {"bart-classifier": inputs["labels"][:, 0], "bart-tagger": inputs["input_ids"]}
        inputs["labels"] = labels.get(model.architecture, 0 * inputs["labels"][:, :2]) % 2
    return inputs


def insert_padding(model, inputs, generator):
    """Inserts padding with invalid values at random positions, or on the right if it would shift the positions."""
    key, mask = "points" if model.reads == "points" else "input_ids", inputs["attention_mask"]
    padded_mask = torch.nn.functional.pad(mask, (0, 3))
    if not isinstance(model, BartBase) and key != "points":  # BART's positions and point labels are absolute
        padded_mask = padded_mask.gather(1, torch.rand(padded_mask.shape, generator=generator).argsort(1))
    source = inputs[key].new_full((*padded_mask.shape, *inputs[key].shape[2:]), torch.nan if key == "points" else -7)
    source[padded_mask] = inputs[key][mask]
    return inputs | {key: source, "attention_mask": padded_mask}


def to_strided_int32(inputs):
    """Converts ids and masks to int32, and stores each tensor with stride 2 in a transposed buffer."""

    def convert_tensor(tensor):
        tensor = tensor if tensor.is_floating_point() else tensor.int()
        return torch.stack([tensor.transpose(0, -1)] * 2, -1)[..., 0].transpose(0, -1)

    return {name: convert_tensor(tensor) for name, tensor in inputs.items()}


def generate_results(model, inputs, **options):
    output = model.generate(**inputs, return_dict_in_generate=True, **options)
    return [row[:length].tolist() for row, length in zip(output.sequences, output.lengths, strict=True)], output[1]


def assert_same_results(actual, expected):
    assert actual[0] == expected[0]
    assert_close(actual[1], expected[1])


def test_every_architecture_has_a_factory():
    assert {architecture for architecture, _ in (GENERATIVE_MODELS | HEAD_MODELS).values()} == set(ARCHITECTURES)


@parametrize_generative_models
def test_generation_is_invariant_to_batching_and_padding(name):
    model = make_model(name)
    for seed in SEEDS:
        rng = random.Random(seed)
        lengths = rng.choices([0, 1, 2, 7], k=seed % 3 + 1)
        options = {
            "num_beams": [2, 4 * VOCAB_SIZE, 4, 6][seed],
            "num_return_sequences": 2,
            "max_new_tokens": rng.choice([1, 2, 5]),
            "no_repeat_ngram_size": rng.randrange(3),
        }
        unbatched = [
            generate_results(model, make_batch(model, [length], labels=False), **options) for length in lengths
        ]
        inputs = insert_padding(model, make_batch(model, lengths, labels=False), torch.Generator().manual_seed(seed))
        expected = [row for rows, _ in unbatched for row in rows], torch.cat([scores for _, scores in unbatched])
        assert_same_results(generate_results(model, to_strided_int32(inputs), **options), expected)


@pytest.mark.slow
@parametrize_architectures
@pytest.mark.parametrize("precision", [torch.float64, torch.float32], ids=["reference", "kernels"])
def test_loss_and_gradients_are_invariant_to_padding_strides_and_int32(name, precision):
    model = make_model(name, dtype=precision)
    for seed, lengths in enumerate([(1,), (0, 1), (7, 0, 2)]):
        inputs = make_training_batch(model, lengths)
        padded = insert_padding(model, inputs, torch.Generator().manual_seed(seed))
        if name == "bart-tagger":
            padded["labels"] = torch.nn.functional.pad(inputs["labels"], (0, 3), value=-100)
        expected, actual = model(**inputs).loss, model(**to_strided_int32(padded)).loss
        assert_close((actual, compute_gradients(model, actual)), (expected, compute_gradients(model, expected)))


@parametrize_architectures
def test_empty_batch_has_zero_loss(name):
    model = make_model(name, dtype=torch.float32)
    loss = model(**{key: tensor[:0] for key, tensor in make_training_batch(model, (3,)).items()}).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in compute_gradients(model, loss).values())


@pytest.mark.slow
@parametrize_generative_models
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_kernels_return_valid_results_for_extreme_options(name, precision):
    model = make_model(name, dtype=precision)
    for lengths, options in [
        ((0,), {}),
        ((0, 0), {"do_sample": True, "top_k": 0}),
        ((1, 0, 5), {"num_beams": 4 * VOCAB_SIZE, "num_return_sequences": 4 * VOCAB_SIZE}),
        ((1, 4), {"num_beams": 4 * VOCAB_SIZE, "num_return_sequences": 3, "do_sample": True, "top_p": 0.5}),
    ]:
        inputs = to_strided_int32(make_batch(model, lengths, labels=False))
        rows, scores = generate_results(model, inputs, max_new_tokens=3, **options)
        assert len(rows) == len(lengths) * options.get("num_return_sequences", 1)
        assert [bool(row) for row in rows] == scores.isfinite().tolist()
        grouped_scores = scores.view(len(lengths), -1)
        assert torch.equal(grouped_scores, grouped_scores.sort(descending=True).values)
        assert grouped_scores[:, 0].isfinite().all()
        assert not {token for row in rows for token in row[1:]} & set(model.generation_config.suppress_tokens)
        assert not any(model.config.eos_token_id in row[1:-1] for row in rows)
    empty_inputs = {key: tensor[:0] for key, tensor in inputs.items()}
    assert generate_results(model, empty_inputs, do_sample=True, num_return_sequences=2)[0] == []


@pytest.mark.slow
@parametrize_generative_models
def test_generate_is_thread_safe_in_training_mode(name):
    model = make_model(name, dtype=torch.float32, **{} if name in ("hull", "tour") else {"dropout": 0.5})
    jobs = [make_batch(model, lengths, labels=False) for lengths in [(3,), (9, 4), (1, 7, 2), (6, 6)]]
    expected = [generate_results(model, inputs, max_new_tokens=2 + i) for i, inputs in enumerate(jobs)]
    model.train()
    barrier = threading.Barrier(len(jobs))

    def run_job(i):
        barrier.wait()
        return [generate_results(model, jobs[i], max_new_tokens=2 + i) for _ in range(2)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        for results, unbatched in zip(pool.map(run_job, range(len(jobs))), expected, strict=True):
            for result in results:
                assert_same_results(result, unbatched)
    assert all(module.training for module in model.modules())


QUICK_TO_COMPILE = ("coverage-scan", "tour")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK_TO_COMPILE else pytest.param(name, marks=pytest.mark.thorough)
        for name in GENERATIVE_MODELS | HEAD_MODELS
    ],
)
def test_training_step_compiles_as_one_graph(name):
    is_transformer = "d_model" in (GENERATIVE_MODELS | HEAD_MODELS)[name][1]
    model = make_model(
        name, dtype=torch.float32, **{"encoder_layers": 1, "decoder_layers": 1} if is_transformer else {}
    )
    model.train(name != "bidirectional-transformer")  # its partner attention applies dropout regardless of the config
    inputs = make_training_batch(model, (5, 1))
    torch.compiler.reset()
    expected, actual = model(**inputs).loss, torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs).loss
    assert_close((actual, compute_gradients(model, actual)), (expected, compute_gradients(model, expected)))


@pytest.mark.parametrize("name", ["bidirectional-transformer", "bart", "language-model"])
def test_length_above_kv_cache_limit_is_rejected(name):
    model = make_model(name)
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate(**make_batch(model, (3,), labels=False), max_new_tokens=10**12)
