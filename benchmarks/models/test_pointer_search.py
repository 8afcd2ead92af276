import functools

import torch

import summ_ops
from benchmarks import baselines
from benchmarks.harness import inputs
from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, Work, create_wide_model_rows, parametrize_rows
from benchmarks.harness.comparisons import create_compiler
from benchmarks.harness.roofline import count_additive_attention_work, count_matrix_weights
from benchmarks.recurrent import SHORT_SHAPE, WIDE_SHAPE, EagerModel
from summ_ops.models import PointerGenerator, PointerGeneratorConfig
from summ_ops.recipes import eager


@torch.no_grad()
def run_eager_search(attend, compute_mixture, model, input_ids, mask, K, T):
    """A batched beam search of T steps with no end token. The beams of a source share its keys."""
    config, head, layer, B = model.config, model.head, model.attention, len(input_ids)
    gates, banned = model.decoder.gates, [*model.generation_config.suppress_tokens, config.eos_token_id]

    def embed_tokens(ids):
        return model.embedding(ids.where(ids < config.vocab_size, config.unk_token_id))

    encoded, hidden, cell = EagerModel.encode_source(model.encoder, embed_tokens(input_ids), mask)
    keys, source_offsets = layer.key_projection(encoded), torch.arange(B, device=DEVICE)[:, None] * K
    state = model.initial_hidden(hidden).relu(), model.initial_cell(cell).relu(), hidden * 0, encoded[..., 0] * 0
    hidden, cell, context, coverage = (field.repeat_interleave(K, 0) for field in state)
    source_ids, source_mask = input_ids.repeat_interleave(K, 0), None if mask is None else mask.repeat_interleave(K, 0)
    histories = torch.full((B * K, 1), config.decoder_start_token_id, device=DEVICE)
    scores = torch.tensor([0.0] + [-torch.inf] * (K - 1), device=DEVICE).repeat(B, 1)
    weights = [chunk.contiguous() for chunk in gates.weight.split([config.embedding_size, config.hidden_size], 1)]
    for _ in range(T):
        merged = model.feed(torch.cat([embed_tokens(histories[:, -1]), context], 1))
        hidden, cell = torch.lstm_cell(merged, (hidden, cell), *weights, gates.bias, torch.zeros_like(gates.bias))
        query = torch.cat([cell, hidden], 1)
        projected = layer.query_projection(query)[:, None]
        attended = attend(projected, keys, encoded, layer.score_weight, layer.coverage_weight, coverage, mask)
        context = attended.context[:, 0]
        logits = head.vocabulary(model.output(torch.cat([hidden, context], 1)))[:, None]
        gate = head.gate(torch.cat([context, query, merged], 1))
        # A source's top K are among its beams' top K, so only those need a logarithm.
        probs = compute_mixture(logits, attended.scores, source_ids, gate, source_mask)[:, 0]
        probs[:, banned] = 0
        probs, ids = probs.topk(K)
        scores, top_indices = (scores.view(-1, 1) + probs.float().log()).view(B, -1).topk(K)
        parents = (top_indices // K + source_offsets).flatten()
        histories = torch.cat([histories[parents], ids.view(B, -1).gather(1, top_indices).view(-1, 1)], 1)
        hidden, cell, context, coverage = (field[parents] for field in (hidden, cell, context, attended.coverage))
    return scores[:, 0] / T


@parametrize_rows(
    Row("paper", "B16 K4 T100 S400 E128 H256 V50000", backward=False, target=Target(speedup=3)),
    Row("ragged", f"K4 {SHORT_SHAPE}", ragged=True, backward=False),
    *create_wide_model_rows(f"K4 {WIDE_SHAPE}", backward=False),
    implementations=("ours", "eager", "compiled"),
)
def test_pointer_search(row, implementation, compare_end_to_end, request):
    B, K, T, S, E, H, V = row.get_sizes("BKTSEHV")
    model = PointerGenerator(PointerGeneratorConfig(vocab_size=V, embedding_size=E, hidden_size=H, coverage=True))
    inputs.sharpen_attention(model.attention)
    mask = inputs.make_length_mask(B, S, row.ragged)
    input_ids, position_count = inputs.make_source_ids(B, S, V, mask).to(DEVICE), inputs.count_valid(mask, B * S)
    model, mask = model.to(DEVICE, row.dtype).eval(), None if mask is None else mask.to(DEVICE)
    compile = (
        create_compiler(request.config.option.smoke) if implementation == "compiled" else lambda function: function
    )
    search = functools.partial(run_eager_search, baselines.create_beam_attention(compile), compile(eager.copy_probs))

    def run_search():
        if implementation == "ours":
            options = {"num_beams": K, "min_new_tokens": T, "max_new_tokens": T}
            return model.generate(input_ids, mask, return_dict_in_generate=True, **options).sequences_scores
        with summ_ops.backend("reference"):  # otherwise the model's layers run summ_ops kernels
            return search(model, input_ids, mask, K, T)

    source_weight_count = count_matrix_weights(model.encoder, model.attention.key_projection)
    step_weight_count = count_matrix_weights(
        model.feed, model.decoder, model.attention.query_projection, model.output, model.head
    )
    step_work = Work(2 * B * K * step_weight_count, B * K * V)
    step_work += count_additive_attention_work(K * position_count, 2 * H, 2 * H, backward=False)
    phases = [
        (Work(2 * position_count * source_weight_count), 0),
        *[(step_work, 4 * (step_weight_count + 4 * H * position_count))] * T,
    ]
    assert_same_result = functools.partial(
        torch.testing.assert_close, rtol=1e-2 if row.dtype == torch.float32 else 0.1, atol=0
    )
    compare_end_to_end(EndToEndCase(run_search, assert_same_result, B * T, lambda _: phases))
