"""Building blocks of the eager model baselines, which run PyTorch operators on the weights of our models."""

import math

import torch
import torch.nn.functional as F

import summ_ops
from benchmarks import baselines
from benchmarks.harness import inputs
from benchmarks.harness.cases import DEVICE, EndToEndCase, Work
from benchmarks.harness.comparisons import assert_same_formula, prepare_model
from benchmarks.harness.roofline import count_matrix_weights

IMPLEMENTATIONS = ("ours", "eager")


def prepare_model_and_batch(row, model, **batch):
    """Returns the model, with sharpened attention, and the batch, both on the device and in the row's dtype."""
    for layer in model.modules():
        if isinstance(layer, summ_ops.nn.PointerAttention):
            inputs.sharpen_attention(layer)
    batch = {name: value.to(DEVICE, row.dtype if value.is_floating_point() else None) for name, value in batch.items()}
    return prepare_model(row, model).eval(), batch


def create_training_case(implementation, model, batch, compute_eager_loss, phases):
    """Forward and backward. `phases` describes the forward pass, from which the total work is derived."""

    def run_model():
        with summ_ops.backend("auto" if implementation == "ours" else "reference"):
            loss = model(**batch).loss if implementation == "ours" else compute_eager_loss(model, **batch)
            return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    def flatten_result(result):
        return {"loss": result[0].double(), "gradients": torch.cat([grad.flatten() for grad in result[1]]).double()}

    def assert_same_result(actual, expected):
        assert_same_formula(flatten_result(actual), flatten_result(expected), next(model.parameters()).dtype)

    work = sum((work for work, _ in phases), Work())
    token_count = int((batch["labels"] != inputs.IGNORE_INDEX).sum())
    return EndToEndCase(
        run_model, assert_same_result, token_count, lambda _: [(Work(3 * work.flops, 2 * work.transcendentals), 0)]
    )


def create_search_case(implementation, model, batch, run_eager_search, K, T, phases, **options):
    """A search of exactly T steps, whose result is each source's highest log-probability."""
    options = {"num_beams": K, "min_new_tokens": T, "max_new_tokens": T, "length_penalty": 0.0} | options

    @torch.no_grad()
    def run_model():
        if implementation == "ours":
            return model.generate(**batch, return_dict_in_generate=True, **options).sequences_scores
        with summ_ops.backend("reference"):
            return run_eager_search(model, K, T, **batch)

    def assert_same_result(actual, expected):  # a near tie can change the beams of a source
        is_float32 = next(model.parameters()).dtype == torch.float32
        assert not is_float32 or torch.isclose(actual, expected, rtol=1e-4).float().mean() >= 0.75
        torch.testing.assert_close(actual, expected, rtol=0.05 if is_float32 else 0.1, atol=0)

    return EndToEndCase(run_model, assert_same_result, len(batch["attention_mask"]) * T, lambda _: phases)


def count_gemm_work(token_count, *modules):
    return Work(2 * token_count * count_matrix_weights(*modules))


def run_beam_search(model, run_step, state, K, T, start_tokens=None, column_ids=None):
    """`run_step(tokens, *state)` returns the log-probabilities and the next state.

    The initial `state` has one row per source. Each of `start_tokens` starts a separately ranked group of beams.
    `column_ids` [B*K,N] maps the columns of the log-probabilities to token ids; the default is the identity.
    """
    config, B = model.config, len(state[0])
    start_tokens = torch.tensor(start_tokens or [config.decoder_start_token_id], device=DEVICE)
    banned, group_size = [*model.generation_config.suppress_tokens, config.eos_token_id], K // len(start_tokens)
    histories = start_tokens.repeat_interleave(group_size).repeat(B)[:, None]
    state = [x.repeat_interleave(K, 0) for x in state]
    scores = torch.tensor([0.0] + [-math.inf] * (group_size - 1), device=DEVICE).repeat(B * len(start_tokens), 1)
    group_offsets = torch.arange(len(scores), device=DEVICE)[:, None] * group_size
    banned = (..., banned) if column_ids is None else torch.isin(column_ids, column_ids.new_tensor(banned))
    for _ in range(T):
        log_probs, *state = run_step(histories[:, -1], *state)
        log_probs[banned] = -math.inf
        log_probs, ids = log_probs.topk(min(group_size, log_probs.shape[1]))  # includes each group's best
        ids = ids if column_ids is None else column_ids.gather(1, ids)
        scores, top_indices = (scores.view(-1, 1) + log_probs).view(len(scores), -1).topk(group_size)
        parents = (top_indices // ids.shape[1] + group_offsets).flatten()
        histories = torch.cat([histories[parents], ids.view(len(scores), -1).gather(1, top_indices).view(-1, 1)], 1)
        state = [x.index_select(0, parents) for x in state]
    return scores.view(B, -1).amax(1)


def create_additive_attention(layer, states, mask):
    """Returns `attend(query [B*K,Q]) -> (context, scores)`. A source's keys are broadcast over its beams."""
    keys = layer.key_projection(states)

    def compute_attention(query):
        query = layer.query_projection(query).view(len(keys), -1, 1, keys.shape[2])
        scores = ((keys[:, None] + query).tanh_() @ layer.score_weight).masked_fill(~mask[:, None], -math.inf)
        return (scores.softmax(2) @ states).flatten(0, 1), scores.flatten(0, 1)

    return compute_attention


def create_lstm_cell(cell):
    """Wraps `torch.lstm_cell` with the weights of a `summ_ops.nn.LSTMCell`."""
    return baselines.create_lstm_step(cell.gates.weight, cell.gates.bias)


def create_gru_cell(cell):
    weights = cell.from_inputs.weight, cell.from_hidden.weight, cell.from_inputs.bias, cell.from_hidden.bias
    return lambda inputs, hidden: torch.gru_cell(inputs, hidden, *weights)


def embed_tokens(model, ids):
    return model.embedding(ids.where(ids < model.config.vocab_size, model.config.unk_token_id))


def shift_labels(model, labels):
    config = model.config
    return F.pad(
        labels.where(labels != inputs.IGNORE_INDEX, config.pad_token_id), (1, -1), value=config.decoder_start_token_id
    )


def compute_masked_mean(labels, losses):
    return losses.where(labels != inputs.IGNORE_INDEX, 0).sum() / (labels != inputs.IGNORE_INDEX).sum()


def make_text_batch(row, *, extended):
    """Returns sources and labels, with padding if `row.ragged`."""
    B, T, S, V = row.get_sizes("BTSV")
    mask = inputs.make_length_mask(B, S, row.ragged)
    input_ids = inputs.make_source_ids(B, S, V, mask, extended=extended)
    return {
        "input_ids": input_ids,
        "attention_mask": input_ids != 1,
        "labels": inputs.make_target_ids(input_ids, T, V, row.ragged),
    }


def count_rows_per_step(row, batch):
    """Returns the number of active rows at each target step. The batch of a search has no labels."""
    B, K, T = row.get_sizes("BKT")
    return (batch["labels"] != inputs.IGNORE_INDEX).sum(0).tolist() if "labels" in batch else [B * K] * T
