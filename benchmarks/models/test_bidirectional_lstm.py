import math

import torch

from benchmarks.harness.cases import Row, Target, Work, create_wide_model_rows, parametrize_rows
from benchmarks.harness.roofline import count_additive_attention_work, count_matrix_weights
from benchmarks.models import eager_models, synchronous
from summ_ops.models import SynchronousLSTM, SynchronousLSTMConfig

SENTENCES, LARGE = "B32 T20 S24 L1 E256 H256 V8000", "B32 T30 S100 L2 E512 H512 V30720"
WIDE_SHAPE = "B6 T8 S32 L1 E96 H160 V4000"
TARGET = Target(speedup=2)


def create_eager_model(model, input_ids, mask, row_count):
    """Returns a step function and the initial state. The first element of a state is the decoder output."""
    states = model.merge(model.first_encoder(model.embedding(input_ids), mask)[0])
    for layer in model.encoders:
        states = layer.read(states, mask)[0]
    attend = eager_models.create_additive_attention(model.attention, states, mask)
    cells = list(map(eager_models.create_lstm_cell, model.decoders))
    partner_attention, zeros = model.partner_attention, states.new_zeros(row_count, states.shape[2])

    def run_step(token, is_valid, partners, output, top_history, keys, valid, *layers):
        top_state, layers = torch.cat([token, output], 1), list(layers)
        for i, cell in enumerate(cells):
            top_state, _ = layers[2 * i : 2 * i + 2] = cell(top_state, *layers[2 * i : 2 * i + 2])
        output = model.output(torch.cat([top_state, attend(top_state)[0]], 1))
        if top_history.shape[1]:
            query = partner_attention.query_projection(top_state)[partners, None]
            scores = (keys + query).tanh_() @ partner_attention.score_weight
            partner_context = scores.masked_fill(~valid, -math.inf).softmax(1)[:, None] @ top_history
            output = output + model.partner_output(partner_context[partners, 0])
        new_entries = top_state, partner_attention.key_projection(top_state), is_valid
        histories = [
            torch.cat([old, new[:, None]], 1) for old, new in zip((top_history, keys, valid), new_entries, strict=True)
        ]
        return output.tanh(), *histories, *layers

    empty_history = zeros[:, None][:, :0]
    return run_step, [zeros, empty_history, empty_history, empty_history[..., 0].bool(), *[zeros] * (2 * len(cells))]


def run_eager_decoder(model, input_ids, mask, tokens, partners):
    (run_step, state), outputs = create_eager_model(model, input_ids, mask, len(tokens)), []
    for token, valid in zip(model.embedding(tokens).unbind(1), (tokens != 1).unbind(1), strict=True):
        state = run_step(token, valid, partners, *state)
        outputs.append(state[0])
    return torch.stack(outputs, 1)


def run_eager_search(model, K, T, input_ids, attention_mask):
    advance_state, state = create_eager_model(model, input_ids, attention_mask, len(input_ids))
    partners = synchronous.get_partner_indices(len(input_ids) * K, K // 2, input_ids.device)

    def run_step(tokens, *state):
        state = advance_state(model.embedding(tokens), tokens != 1, partners, *state)
        return model.head(state[0]).log_softmax(1), *state

    return eager_models.run_beam_search(model, run_step, state, K, T, model.config.start_tokens)


def create_problem(row):
    B, L, E, H, V = row.get_sizes("BLEHV")
    model = SynchronousLSTM(SynchronousLSTMConfig(vocab_size=V, embedding_size=E, hidden_size=H, layers=L))
    torch.nn.init.normal_(model.partner_output.weight, std=H**-0.5)
    model, batch = eager_models.prepare_model_and_batch(row, model, **synchronous.make_batch(row))
    position_count = int(batch["attention_mask"].sum())
    step_modules = (
        model.decoders,
        model.attention.query_projection,
        model.partner_attention,
        model.output,
        model.partner_output,
    )
    encoder_work = eager_models.count_gemm_work(
        position_count, model.first_encoder, model.merge, model.encoders, model.attention.key_projection
    )
    phases, (stream_count, scored_stream_count) = [(encoder_work, 0)], (4, 2) if row.backward else (1, 1)
    for step, count in enumerate(eager_models.count_rows_per_step(row, batch)):
        stream = eager_models.count_gemm_work(1, *step_modules)
        stream += count_additive_attention_work(position_count / B + step, H, H, False)
        work = (stream * stream_count + Work(2 * H * V, V) * scored_stream_count) * count
        phases.append((work, 4 * (count_matrix_weights(*step_modules, model.head) + 2 * H * position_count)))
    return model, batch, phases


@parametrize_rows(
    Row("sentences", SENTENCES, ragged=True, target=TARGET),
    Row("large", LARGE, ragged=True, slow=True, target=TARGET),
    *create_wide_model_rows(WIDE_SHAPE),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_bidirectional_lstm(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row)
    compute_loss = synchronous.create_eager_loss(run_eager_decoder)
    compare_end_to_end(eager_models.create_training_case(implementation, model, batch, compute_loss, phases))


@parametrize_rows(
    Row("sentences", f"K4 {SENTENCES}", ragged=True, backward=False, target=TARGET),
    Row("large", f"K4 {LARGE}", ragged=True, backward=False, slow=True, target=TARGET),
    *create_wide_model_rows(f"K4 {WIDE_SHAPE}", backward=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_bidirectional_lstm_search(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row)
    case = eager_models.create_search_case(implementation, model, batch, run_eager_search, *row.get_sizes("KT"), phases)
    compare_end_to_end(case)
