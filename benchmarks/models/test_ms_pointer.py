import torch
import torch.nn.functional as F

from benchmarks.harness import inputs
from benchmarks.harness.cases import Row, Target, create_wide_model_rows, parametrize_rows
from benchmarks.harness.roofline import count_additive_attention_work, count_matrix_weights
from benchmarks.models import eager_models
from summ_ops.models import MSPointer, MSPointerConfig

TITLES = "B128 T10 S30 R8 E128 H256 V10000"  # R is the length of the knowledge source
ABSTRACTS = "B32 T16 S200 R20 E128 H128 V10000"
WIDE_SHAPE = "B6 T8 S48 R12 E96 H160 V4000"
TARGET = Target(speedup=2)


def create_eager_model(model, input_ids, attention_mask, knowledge_ids):
    """Returns a step function, the initial state and the source ids. A step gives a probability per position."""
    ids = F.pad(input_ids, (0, 1), value=model.config.eos_token_id), knowledge_ids
    masks = F.pad(attention_mask, (0, 1), value=True), knowledge_ids != model.config.pad_token_id
    title, title_end, _ = model.title_encoder(eager_models.embed_tokens(model, ids[0]), masks[0])
    knowledge, knowledge_end, _ = model.knowledge_encoder(eager_models.embed_tokens(model, ids[1]), masks[1])
    attend_title = eager_models.create_additive_attention(model.title_attention, title, masks[0])
    attend_knowledge = eager_models.create_additive_attention(model.knowledge_attention, knowledge, masks[1])
    advance_state, final_states = eager_models.create_lstm_cell(model.decoder), torch.cat([title_end, knowledge_end], 1)

    def run_step(token, hidden, cell, contexts):
        hidden, cell = advance_state(torch.cat([token, contexts], 1), hidden, cell)
        (title_context, title_scores) = attend_title(hidden)
        (knowledge_context, knowledge_scores) = attend_knowledge(hidden)
        contexts = torch.cat([title_context, knowledge_context], 1)
        gate = model.gate(torch.cat([hidden, token, contexts], 1)).sigmoid()
        probs = torch.cat([gate * title_scores.softmax(1), (1 - gate) * knowledge_scores.softmax(1)], 1)
        return probs, hidden, cell, contexts

    hidden = model.initial_hidden(final_states).relu()
    return run_step, [hidden, torch.zeros_like(hidden), torch.zeros_like(final_states)], torch.cat(ids, 1)


def compute_eager_loss(model, labels, **sources):
    (run_step, state, ids), history = create_eager_model(model, **sources), []
    for token in eager_models.embed_tokens(model, eager_models.shift_labels(model, labels)).unbind(1):
        probs, *state = run_step(token, *state)
        history.append(probs)
    target_probs = (torch.stack(history, 1) * (ids[:, None] == labels[..., None])).sum(2)
    return eager_models.compute_masked_mean(labels, -target_probs.where(labels != inputs.IGNORE_INDEX, 1).log())


def run_eager_search(model, K, T, **sources):
    advance_state, state, ids = create_eager_model(model, **sources)
    first_occurrences = (ids[..., None] == ids[:, None]).byte().argmax(2).repeat_interleave(K, 0)

    def run_step(tokens, *state):
        probs, *state = advance_state(eager_models.embed_tokens(model, tokens), *state)
        return torch.zeros_like(probs).scatter_add_(1, first_occurrences, probs).log_(), *state

    return eager_models.run_beam_search(model, run_step, state, K, T, column_ids=ids.repeat_interleave(K, 0))


def create_problem(row, *excluded_names):
    B, R, E, H, V = row.get_sizes("BREHV")
    batch = eager_models.make_text_batch(row, extended=True)
    batch["knowledge_ids"] = inputs.make_source_ids(B, R, V, inputs.make_length_mask(B, R, row.ragged), extended=False)
    copied = batch["input_ids"].gather(1, torch.randint(max(row.get_sizes("S")[0] // 4, 1), batch["labels"].shape))
    batch["labels"] = copied.where(batch["labels"] != inputs.IGNORE_INDEX, inputs.IGNORE_INDEX)
    batch = {name: tensor for name, tensor in batch.items() if name not in excluded_names}
    model = MSPointer(MSPointerConfig(vocab_size=V, embedding_size=E, hidden_size=H))
    model, batch = eager_models.prepare_model_and_batch(row, model, **batch)
    position_count = int(batch["attention_mask"].sum() + (batch["knowledge_ids"] != 1).sum()) + B
    step_modules = model.decoder, model.title_attention.query_projection, model.knowledge_attention.query_projection
    step_work = eager_models.count_gemm_work(1, *step_modules)
    step_work += count_additive_attention_work(position_count / B, H, 2 * H, False)
    encoder_work = eager_models.count_gemm_work(
        position_count, model.title_encoder, model.title_attention.key_projection
    )
    byte_count = 4 * (count_matrix_weights(*step_modules) + 3 * H * position_count)
    steps = [(step_work * count, byte_count) for count in eager_models.count_rows_per_step(row, batch)]
    return model, batch, [(encoder_work, 0), *steps]


@parametrize_rows(
    Row("titles", TITLES, ragged=True, target=TARGET),
    Row("abstracts", ABSTRACTS, ragged=True, slow=True, target=TARGET),
    *create_wide_model_rows(WIDE_SHAPE),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_ms_pointer(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row)
    compare_end_to_end(eager_models.create_training_case(implementation, model, batch, compute_eager_loss, phases))


@parametrize_rows(
    Row("titles", f"K4 {TITLES}", ragged=True, backward=False, target=TARGET),
    Row("abstracts", f"K4 {ABSTRACTS}", ragged=True, backward=False, slow=True, target=TARGET),
    *create_wide_model_rows(f"K4 {WIDE_SHAPE}", backward=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_ms_pointer_search(row, implementation, compare_end_to_end):
    model, batch, phases = create_problem(row, "labels")
    case = eager_models.create_search_case(implementation, model, batch, run_eager_search, *row.get_sizes("KT"), phases)
    compare_end_to_end(case)
