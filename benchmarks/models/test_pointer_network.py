import math

import torch
import torch.nn.functional as F

from benchmarks.harness.cases import Row, Target, create_wide_model_rows, parametrize_rows
from benchmarks.harness.roofline import count_additive_attention_work
from benchmarks.models import eager_models
from benchmarks.recurrent import run_fused_lstm
from summ_ops.models import PointerNetwork, PointerNetworkConfig

TARGET = Target(speedup=2)


def run_eager_encoder(model, points):
    embedded = torch.cat([model.end.expand(len(points), 1, -1), model.embedding(points - 0.5)], 1)
    zeros = embedded.new_zeros(1, len(embedded), model.config.hidden_size)
    states, hidden, cell = run_fused_lstm([model.encoder], embedded, zeros, zeros)
    return embedded, model.key_projection(states), hidden, cell


def compute_eager_loss(model, points, attention_mask, labels):
    embedded, keys, hidden, cell = run_eager_encoder(model, points)
    tokens = eager_models.shift_labels(model, labels)
    decoder_inputs = embedded.gather(1, tokens[..., None].expand(-1, -1, embedded.shape[2]))
    queries = model.query_projection(run_fused_lstm([model.decoder], decoder_inputs, hidden, cell)[0])
    # A GPU scores all steps at once; a CPU scores one at a time, to stay in cache.
    query_chunks = [queries] if queries.is_cuda else queries.split(1, 1)
    scores = torch.cat([(keys[:, None] + chunk[:, :, None]).tanh_() @ model.score_weight for chunk in query_chunks], 1)
    banned = F.one_hot(tokens, embedded.shape[1]).cumsum(1) > 0
    banned[:, -1, 0] = False
    return F.cross_entropy(scores.masked_fill(banned, -math.inf).flatten(0, 1), labels.flatten())


def run_eager_search(model, K, T, points, attention_mask):
    embedded, keys, hidden, cell = run_eager_encoder(model, points)
    decoder, source_indices = model.decoder, torch.arange(len(points), device=points.device).repeat_interleave(K)
    weights = decoder.input_weight, decoder.hidden_weight, decoder.bias, torch.zeros_like(decoder.bias)

    def run_step(tokens, hidden, cell, visited):
        hidden, cell = torch.lstm_cell(embedded[source_indices, tokens], (hidden, cell), *weights)
        query = model.query_projection(hidden).view(len(keys), K, 1, -1)
        scores = ((keys[:, None] + query).tanh_() @ model.score_weight).flatten(0, 1)
        visited.scatter_(1, tokens[:, None], True)
        return scores.masked_fill(visited, -math.inf).log_softmax(1), hidden, cell, visited

    return eager_models.run_beam_search(
        model, run_step, [hidden[0], cell[0], torch.zeros_like(keys[..., 0], dtype=torch.bool)], K, T
    )


def create_problem(row, **extra_inputs):
    B, K, S, H = row.get_sizes("BKSH")
    model = PointerNetwork(PointerNetworkConfig(task="tsp", hidden_size=H))
    model, batch = eager_models.prepare_model_and_batch(
        row, model, points=torch.rand(B, S, 2), attention_mask=torch.ones(B, S).bool(), **extra_inputs
    )
    step_work = eager_models.count_gemm_work(1, model.decoder, model.query_projection)
    step_work += count_additive_attention_work(S + 1, H, 0, False)
    encoder_work = eager_models.count_gemm_work(B * (S + 1), model.encoder, model.key_projection)
    return model, batch, [(encoder_work + step_work * (B * K * S), 0)]


@parametrize_rows(
    Row("ten", "B128 S10 H256", target=TARGET),
    Row("fifty", "B128 S50 H256", slow=True, target=TARGET),
    *create_wide_model_rows("B6 S16 H160", ragged=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_pointer_network(row, implementation, compare_end_to_end):
    """Tours of S cities."""
    model, batch, phases = create_problem(row, labels=F.pad(torch.rand(row.get_sizes("BS")).argsort(1) + 1, (0, 1)))
    compare_end_to_end(eager_models.create_training_case(implementation, model, batch, compute_eager_loss, phases))


@parametrize_rows(
    Row("ten", "B128 K4 S10 H256", backward=False, target=TARGET),
    Row("fifty", "B128 K4 S50 H256", backward=False, slow=True, target=TARGET),
    *create_wide_model_rows("B6 K4 S16 H160", ragged=False, backward=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_pointer_network_search(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row)
    case = eager_models.create_search_case(implementation, model, batch, run_eager_search, *row.get_sizes("KS"), phases)
    compare_end_to_end(case)
