import math

import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import Row, Target, Work, create_wide_model_rows, parametrize_rows
from benchmarks.harness.roofline import count_additive_attention_work, count_matrix_weights
from benchmarks.models import eager_models
from benchmarks.recurrent import PAPER_SHAPE, SHORT_SHAPE, WIDE_SHAPE
from summ_ops.models import CopyNet, CopyNetConfig

TARGET = Target(speedup=2)


def create_eager_model(model, input_ids, mask):
    """Returns a step function and the initial state, which is the hidden state and the copy scores."""
    states, hidden = model.encoder(eager_models.embed_tokens(model, input_ids), mask)
    attend = eager_models.create_additive_attention(model.attention, states, mask)
    keys = model.copy_projection(states).tanh().mT
    advance_state, B = eager_models.create_gru_cell(model.decoder), len(states)

    def run_step(tokens, embedded, hidden, scores):
        matches = (tokens.view(B, -1, 1) == input_ids[:, None]) & mask[:, None]
        selected = (scores.view_as(matches).masked_fill(~matches, -1e30).softmax(2) * matches) @ states
        cell_inputs = torch.cat([embedded, selected.flatten(0, 1), attend(hidden)[0]], 1)
        hidden = advance_state(cell_inputs, hidden)
        return hidden, (hidden.view(B, -1, hidden.shape[1]) @ keys).masked_fill(~mask[:, None], -math.inf).flatten(0, 1)

    return run_step, [model.initial_hidden(hidden).tanh(), torch.zeros_like(states[..., 0])]


def compute_eager_loss(model, input_ids, attention_mask, labels):
    (run_step, state), history, V = create_eager_model(model, input_ids, attention_mask), [], model.config.vocab_size
    tokens, valid = eager_models.shift_labels(model, labels), labels != inputs.IGNORE_INDEX
    for pair in zip(tokens.unbind(1), eager_models.embed_tokens(model, tokens).unbind(1), strict=True):
        history.append(state := run_step(*pair, *state))
    outputs, scores = (torch.stack(field, 1)[valid] for field in zip(*history, strict=True))
    logits, targets = model.head.vocabulary(outputs), labels[valid][:, None]
    generated = logits.gather(1, targets.clamp(max=V - 1)).masked_fill(targets >= V, -math.inf)
    copied = scores.masked_fill((input_ids[:, None] != labels[..., None])[valid], -math.inf)
    return (logits.logsumexp(1).logaddexp(scores.logsumexp(1)) - torch.cat([generated, copied], 1).logsumexp(1)).mean()


def run_eager_search(model, K, T, input_ids, attention_mask):
    advance_state, state = create_eager_model(model, input_ids, attention_mask)
    source_ids, V = input_ids.repeat_interleave(K, 0), model.config.vocab_size

    def run_step(tokens, *state):
        hidden, scores = advance_state(tokens, eager_models.embed_tokens(model, tokens), *state)
        probs = torch.cat([model.head.vocabulary(hidden), scores], 1).softmax(1)
        copied = probs[:, V:].clone()
        probs[:, V:] = 0
        return probs.scatter_add_(1, source_ids, copied).log_(), hidden, scores

    return eager_models.run_beam_search(model, run_step, state, K, T)


def create_problem(row, *excluded_names):
    B, E, H, V = row.get_sizes("BEHV")
    batch = eager_models.make_text_batch(row, extended=True)
    batch = {name: tensor for name, tensor in batch.items() if name not in excluded_names}
    model = CopyNet(CopyNetConfig(vocab_size=V, embedding_size=E, hidden_size=H))
    model, batch = eager_models.prepare_model_and_batch(row, model, **batch)
    position_count = int(batch["attention_mask"].sum())
    step_modules = model.decoder, model.attention.query_projection, model.head
    step_work = eager_models.count_gemm_work(1, *step_modules) + Work(transcendentals=V)
    step_work += count_additive_attention_work(position_count / B, H, 3 * H, False)
    encoder_work = eager_models.count_gemm_work(
        position_count, model.encoder, model.attention.key_projection, model.copy_projection
    )
    byte_count = 4 * (count_matrix_weights(*step_modules) + 4 * H * position_count)
    steps = [(step_work * count, byte_count) for count in eager_models.count_rows_per_step(row, batch)]
    return model, batch, [(encoder_work, 0), *steps]


@parametrize_rows(
    Row("ragged", SHORT_SHAPE, ragged=True, target=TARGET),
    Row("long", PAPER_SHAPE, slow=True, target=TARGET),
    *create_wide_model_rows(WIDE_SHAPE),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_copynet(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row)
    compare_end_to_end(eager_models.create_training_case(implementation, model, batch, compute_eager_loss, phases))


@parametrize_rows(
    Row("ragged", f"K4 {SHORT_SHAPE}", ragged=True, backward=False, target=TARGET),
    Row("long", f"K4 {PAPER_SHAPE}", backward=False, slow=True, target=TARGET),
    *create_wide_model_rows(f"K4 {WIDE_SHAPE}", backward=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_copynet_search(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row, "labels")
    case = eager_models.create_search_case(implementation, model, batch, run_eager_search, *row.get_sizes("KT"), phases)
    compare_end_to_end(case)
