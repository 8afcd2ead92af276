import pytest
import torch

from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, create_wide_model_rows, parametrize_rows
from benchmarks.harness.comparisons import assert_same_formula
from benchmarks.harness.roofline import count_linear_work, count_window_pairs
from benchmarks.models import shapes
from summ_ops.models import TopDown, TopDownConfig
from summ_ops.models.common.transformer import POSITION_OFFSET
from summ_ops.nn import Padding

transformers = pytest.importorskip("transformers")
BASE = "L6 E768 H12 V1000"  # the encoder only indexes the embedding, so V has little effect

LED_NAMES = {
    "attention.out_proj": "self_attn.output",
    "attention_norm": "self_attn_layer_norm",
    "expand": "fc1",
    "contract": "fc2",
    "feed_forward_norm": "final_layer_norm",
}


def create_led_encoder(model, fields):
    """LED with the weights of `model`'s token layers. An untrained top-down update is 0, so the outputs are equal."""
    config = model.config
    window = {"attention_window": 2 * config.radius, "max_encoder_position_embeddings": config.max_source_positions}
    led = transformers.LEDModel(transformers.LEDConfig(**fields | {"decoder_layers": 1}, **window)).encoder
    led.embed_tokens.load_state_dict(model.embedding.state_dict())
    led.embed_positions.load_state_dict({"weight": model.encoder.positions.table.weight[POSITION_OFFSET:]})
    for hf_layer, layer in zip(led.layers, model.encoder.layers, strict=True):
        for native_name, hf_name in LED_NAMES.items():
            hf_layer.get_submodule(hf_name).load_state_dict(layer.get_submodule(native_name).state_dict())
        qkv_parameters = layer.attention.in_proj_weight.chunk(3), layer.attention.in_proj_bias.chunk(3)
        for name, weight, bias in zip(("query", "key", "value"), *qkv_parameters, strict=True):
            getattr(hf_layer.self_attn.longformer_self_attn, name).load_state_dict({"weight": weight, "bias": bias})
    return led


def count_encoder_work(config, N):
    M = -(-max(N - config.kernel_size, 0) // config.stride) + 1
    top_down_work = count_linear_work(N + M, 2 * config.d_model**2, True)
    top_down_work += shapes.count_attention_work(config, N * M, True)
    return (
        shapes.count_encoder_layer_work(config, N, count_window_pairs(N, config.radius), True) * config.encoder_layers
        + shapes.count_encoder_layer_work(config, M, M * M, True) * config.segment_layers
        + top_down_work * config.top_down_layers
    )


@parametrize_rows(
    Row("base", f"N8192 R512 {BASE}", target=Target(speedup=2, memory=1 / 2), slow=True),
    Row("short", "N1500 R128 L3 E256 H4 V1000"),
    *create_wide_model_rows("B2 N384 R48 L3 E192 H4 V1000", ragged=False, compiled=False),
    implementations=("ours", "LED"),
)
def test_top_down_encoder(row, implementation, compare_end_to_end):
    """Forward and backward, without dropout."""
    (B, N, R), fields = row.get_sizes("BNR"), shapes.get_config_fields(row)
    layer_counts = TopDownConfig.get_layer_counts(fields["encoder_layers"])
    model = TopDown(TopDownConfig(**fields, **layer_counts, radius=R))
    input_ids = torch.randint(4, fields["vocab_size"], (B, N)).to(DEVICE)
    output_gradient = torch.randn(B, N, fields["d_model"]).to(DEVICE, row.dtype)
    module = (model if implementation == "ours" else create_led_encoder(model, fields)).to(DEVICE, row.dtype).eval()

    def run_encoder():
        if implementation == "ours":
            embedding, states = module.embedding, module.encoder(module.embedding(input_ids), Padding(None))
        else:
            embedding, states = module.embed_tokens, module(input_ids).last_hidden_state
        states.backward(output_gradient)
        result = {"states": states.detach(), "gradient": embedding.weight.grad}
        module.zero_grad()
        return result

    def assert_same_result(actual, expected):
        assert_same_formula(actual, {name: tensor.double() for name, tensor in expected.items()}, row.dtype)

    case = EndToEndCase(
        run_encoder, assert_same_result, B * N, lambda _: [(count_encoder_work(model.config, N) * B, 0)]
    )
    compare_end_to_end(case)
