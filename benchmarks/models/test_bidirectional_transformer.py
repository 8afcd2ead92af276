import torch
import torch.nn.functional as F

from benchmarks.baselines import project_heads
from benchmarks.harness.cases import Row, Target, create_wide_model_rows, parametrize_rows
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import eager_models, shapes, synchronous
from summ_ops.models import SynchronousTransformer, SynchronousTransformerConfig

SENTENCES, BASE = "B32 T20 S24 L3 E256 H4 V8000", "B16 T30 S100 L6 E512 H8 V30720"


def project_output(layer, heads):
    return layer.out_proj(heads.transpose(1, 2).flatten(2))


def create_eager_model(model, input_ids, mask):
    """Runs the encoder, and returns a function for the part of a decoder layer after its two self-attentions."""
    states, mask = model.embed_tokens(input_ids, torch.arange(mask.shape[1], device=mask.device)), mask[:, None, None]
    for layer in model.encoder:
        attended = project_output(
            layer.attention, F.scaled_dot_product_attention(*project_heads(layer.attention, states, 0, 3), mask)
        )
        states = layer.apply_feed_forward(layer.attention_norm(states + attended))
    sources = [project_heads(layer.cross_attention, states, 1, 3).contiguous() for layer in model.decoder]

    def complete_layer(index, hidden, self_context, partner_context):
        layer = model.decoder[index]
        hidden = layer.attention_norm(
            hidden + project_output(layer.attention, self_context + 0.1 * partner_context.tanh())
        )
        (q,) = project_heads(layer.cross_attention, hidden.view(len(states), -1, hidden.shape[2]), 0, 1)
        attended = project_output(layer.cross_attention, F.scaled_dot_product_attention(q, *sources[index], mask))
        return layer.apply_feed_forward(layer.cross_norm(hidden + attended.view_as(hidden)))

    return complete_layer


def run_eager_decoder(model, input_ids, mask, tokens, partners):
    complete_layer = create_eager_model(model, input_ids, mask)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    hidden = model.embed_tokens(tokens, positions)
    visible = (positions <= positions[:, None]) & (tokens != 1)[partners, None, None]
    for index, layer in enumerate(model.decoder):
        q, k, v = project_heads(layer.attention, hidden, 0, 3)
        partner_context = F.scaled_dot_product_attention(
            q, k.index_select(0, partners), v.index_select(0, partners), visible
        )
        hidden = complete_layer(index, hidden, F.scaled_dot_product_attention(q, k, v, is_causal=True), partner_context)
    return hidden


def run_eager_search(model, K, T, input_ids, attention_mask):
    complete_layer, config, B = create_eager_model(model, input_ids, attention_mask), model.config, len(input_ids)
    partners = synchronous.get_partner_indices(B * K, K // 2, input_ids.device)

    def run_step(tokens, *caches):
        hidden, caches = model.embed_tokens(tokens[:, None], tokens.new_tensor([caches[0].shape[3]])), list(caches)
        for index, layer in enumerate(model.decoder):
            projected = project_heads(layer.attention, hidden, 0, 3)
            caches[index] = torch.cat([caches[index], projected[1:].transpose(0, 1)], 3)
            # One call attends to a row's KV cache with both its query and its partner's query.
            attended = F.scaled_dot_product_attention(
                torch.cat([projected[0], projected[0, partners]], 2), *caches[index].unbind(1)
            )
            hidden = complete_layer(index, hidden, attended[:, :, :1], attended[partners, :, 1:])
        return F.linear(hidden[:, 0], model.output_weight).log_softmax(1), *caches

    head_count = config.decoder_attention_heads
    caches = [model.output_weight.new_zeros(B, 2, head_count, 0, config.d_model // head_count)] * config.decoder_layers
    return eager_models.run_beam_search(model, run_step, caches, K, T, config.start_tokens)


def create_problem(row):
    model = SynchronousTransformer(SynchronousTransformerConfig(**shapes.get_config_fields(row)))
    model, batch = eager_models.prepare_model_and_batch(row, model, **synchronous.make_batch(row))
    return model, batch, batch["attention_mask"].sum(1).tolist()


@parametrize_rows(
    Row("sentences", SENTENCES, ragged=True, target=Target(speedup=1)),
    Row("base", BASE, ragged=True, slow=True, target=Target(speedup=1)),
    *create_wide_model_rows(shapes.WIDE_SHAPE),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_bidirectional_transformer(row, implementation, compare_end_to_end):
    """Without dropout."""
    model, batch, lengths = create_problem(row)
    config, token_count = model.config, sum(eager_models.count_rows_per_step(row, batch))
    # Only two of the four streams are projected to logits.
    weight_count = 4 * shapes.count_step_weights(config) - 2 * model.output_weight.numel()
    work = shapes.count_source_work(config, lengths, False) + count_linear_work(token_count, weight_count, False)
    compute_loss = synchronous.create_eager_loss(run_eager_decoder)
    compare_end_to_end(eager_models.create_training_case(implementation, model, batch, compute_loss, [(work, 0)]))


@parametrize_rows(
    Row("sentences", f"K4 {SENTENCES}", ragged=True, backward=False, target=Target(speedup=2)),
    Row("base", f"K4 {BASE}", ragged=True, backward=False, slow=True, target=Target(speedup=2)),
    *create_wide_model_rows(f"K4 {shapes.WIDE_SHAPE}", backward=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_bidirectional_transformer_search(row, implementation, compare_end_to_end):
    (model, batch, lengths), (B, K, T) = create_problem(row), row.get_sizes("BKT")
    phases = shapes.list_search_phases(model.config, lengths, [T] * B, K, row.dtype)
    compare_end_to_end(eager_models.create_search_case(implementation, model, batch, run_eager_search, K, T, phases))
