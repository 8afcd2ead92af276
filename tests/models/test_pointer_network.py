import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from summ_ops.models import PointerNetwork, PointerNetworkConfig
from tests.models import reference_equations
from tests.support.model_factories import make_batch, make_model, train_model


@pytest.mark.parametrize(("name", "answer"), [("hull", [1, 4, 2, 1, 0]), ("tour", [1, 4, 2, 3, 0])])
def test_loss_matches_reference_equations(name, answer):
    model, points = make_model(name), torch.rand(4, 2, dtype=torch.float64)
    embedded = torch.cat([model.end[None], model.embedding(points - 0.5)])
    states, final_state = reference_equations.run_lstm(model.encoder, embedded)
    losses = []
    for step, hidden in enumerate(
        reference_equations.run_lstm(model.decoder, embedded[[0, *answer[:-1]]], final_state)[0]
    ):
        summed = states @ model.key_projection.weight.T + model.query_projection.weight @ hidden
        weights = (summed.tanh() @ model.score_weight).exp()
        allowed = range(5) if name == "hull" else set(range(1, 5)) - set(answer[:step]) or [0]
        losses.append(-(weights[answer[step]] / weights[list(allowed)].sum()).log())
    assert_close(model(points[None], labels=torch.tensor([answer])).loss, torch.stack(losses).mean())


@pytest.mark.slow
@pytest.mark.cuda_kernel
@pytest.mark.parametrize("options", [{"num_beams": 1}, {}, {"do_sample": True, "num_beams": 1}])
def test_untrained_tours_are_permutations(options, backend, device):
    model = make_model("tour", device, torch.float32)
    sequences, scores, lengths = model.generate(
        **make_batch(model, (3, 5), labels=False), return_dict_in_generate=True, **options
    )
    assert scores.isfinite().all()
    assert [sorted(row[1:n]) for row, n in zip(sequences.tolist(), lengths, strict=True)] == [[*range(4)], [*range(6)]]


def test_convex_hull_allows_repeats_and_ends_at_max_length():
    model = make_model("hull")
    inputs = make_batch(model, (3, 5), labels=False)
    assert model(**inputs, labels=torch.tensor([[1, 2, 3, 1, 0], [2, 2, 2, 2, 0]])).loss.isfinite()
    assert model(**inputs, decoder_input_ids=torch.tensor([[0, 1, 2, 3, 1]] * 2)).log_probs[0, -1, 0] == 0


def test_invalid_inputs_are_rejected():
    with pytest.raises(ValueError, match=r"points must have shape \[B, S, 2\]"):
        make_model("hull").generate(torch.rand(1, 4, 3))
    with pytest.raises(RuntimeError, match="not close a tour"):
        make_model("tour")(torch.rand(1, 3, 2), labels=torch.tensor([[1, 2, 3, 1, 0]]))
    with pytest.raises(ValueError, match="task must be one of"):
        PointerNetworkConfig(task="sorting")


@pytest.mark.slow
def test_model_generalizes_to_more_points_than_in_training():
    def sample_batch(batch_size=64, point_count=None):
        points = torch.rand(batch_size, point_count or int(torch.randint(3, 7, ())), 2)
        return {
            "points": points,
            "labels": F.pad(torch.stack([points[..., 0].argmin(1), points[..., 1].argmax(1)], 1) + 1, (0, 1)),
        }

    model = train_model(PointerNetwork(PointerNetworkConfig(embedding_size=8, hidden_size=16)), sample_batch, 250, 2e-2)
    inputs = sample_batch(200, 10)
    assert (model.generate(inputs["points"])[:, 1:4] == inputs["labels"]).all(1).float().mean() > 0.75  # chance is 0.01
