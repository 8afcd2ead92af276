"""transformers models with `attn_implementation="summ_ops"`, against "sdpa", and with `use_fused_loss`."""

import functools

import pytest
import torch

from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, parametrize_rows
from benchmarks.harness.comparisons import assert_same_formula, assert_same_loss
from benchmarks.harness.roofline import (
    count_dot_attention_work,
    count_linear_work,
    count_loss_work,
    count_matrix_weights,
    count_window_pairs,
)

transformers = pytest.importorskip("transformers")
integrations = pytest.importorskip("summ_ops.integrations")
ATTENTION_NAMES = {"ours": "summ_ops", "sdpa": "sdpa"}
MISTRAL_GROUP_SIZE = 4  # query heads per key head


def create_model(row, implementation, auto_class, config_class, **fields):
    L, H, D, V = row.get_sizes("LHDV")
    config = config_class(vocab_size=V, hidden_size=H * D, num_hidden_layers=L, num_attention_heads=H, **fields)
    return auto_class.from_config(config, attn_implementation=ATTENTION_NAMES[implementation]).to(DEVICE, row.dtype)


def count_layers_work(row, layers, pair_count):
    """`pair_count` counts one head's unmasked (query, key) pairs in one sequence, summed over `layers`."""
    B, N, H, D = row.get_sizes("BNHD")
    linear_work = count_linear_work(B * N, count_matrix_weights(layers), row.backward)
    return linear_work + count_dot_attention_work(B * H * pair_count, D, row.backward)


@parametrize_rows(
    Row("base", "B1 N8192 R64 L22 H12 D64 V50368", backward=False, target=Target(2.0), slow=True),
    # Three layers are one period of the model's pattern. These rows show how memory grows with the length.
    *(Row(f"3-layers-{N}", f"B1 N{N} R64 L3 H12 D64 V50368", backward=False) for N in (2048, 4096, 8192)),
    Row("3-layers-training", "B1 N8192 R64 L3 H12 D64 V50368", slow=True),
    Row("wide-odd", "B2 N1501 R37 L3 H5 D48 V4001", wide=True),
    implementations=tuple(ATTENTION_NAMES),
)
def test_hf_modernbert(row, implementation, compare_end_to_end):
    """The encoder of ModernBERT-base, in which every third layer has full attention."""
    B, N, R, H, D, V = row.get_sizes("BNRHDV")
    token_ids = {f"{name}_token_id": index for index, name in enumerate(("pad", "bos", "eos", "cls", "sep"))}
    fields = {"intermediate_size": H * D * 3 // 2, "local_attention": 2 * R, **token_ids}
    model = create_model(row, implementation, transformers.AutoModel, transformers.ModernBertConfig, **fields)
    model.train(row.backward).requires_grad_(row.backward)
    input_ids = torch.randint(len(token_ids), V, (B, N)).to(DEVICE)

    def run_model():
        states = model(input_ids).last_hidden_state
        if row.backward:
            states.backward(states.detach())
            model.zero_grad()
        return states.detach()

    def assert_same_result(actual, expected):
        assert_same_formula({"states": actual}, {"states": expected.double()}, row.dtype)

    pair_counts = {"full_attention": N * N, "sliding_attention": count_window_pairs(N, R)}
    work = count_layers_work(row, model.layers, sum(pair_counts[name] for name in model.config.layer_types))
    compare_end_to_end(EndToEndCase(run_model, assert_same_result, B * N, lambda _: [(work, 0)]))


@parametrize_rows(
    Row("width-512", "B1 N8192 R512 L2 H4 D128 V4000", target=Target(2.0)),
    Row("width-1024", "B1 N8192 R512 L1 H8 D128 V4000", target=Target(2.0), slow=True),
    Row("wide-odd", "B2 N3001 R200 L2 H12 D32 V4001", wide=True),
    implementations=tuple(ATTENTION_NAMES),
)
def test_hf_mistral(row, implementation, compare_end_to_end):
    """Forward, backward and AdamW, with Mistral 7B's proportions and a window of R tokens.

    The linear layers cost the same in both implementations, so the speedup falls as the width grows.
    """
    compare_end_to_end(create_training_case(row, create_decoder(row, implementation, transformers.MistralConfig)))


@parametrize_rows(
    Row("large-vocabulary", "B1 N2048 R512 L2 H4 D128 V64000", slow=True),
    Row("odd", "B2 N301 R200 L1 H4 D32 V10007"),
    implementations=("ours", "plain-loss"),
)
def test_hf_causal_loss(row, implementation, compare_end_to_end):
    """A training step with and without `use_fused_loss`, on the same attention, for Gemma 2's softcapped logits."""
    layer_types = ["sliding_attention"] * row.get_sizes("L")[0]
    model = create_decoder(row, "ours", transformers.Gemma2Config, layer_types=layer_types)
    compare_end_to_end(
        create_training_case(row, integrations.use_fused_loss(model) if implementation == "ours" else model)
    )


def create_decoder(row, implementation, config_class, **fields):
    R, H, D = row.get_sizes("RHD")
    fields |= {"intermediate_size": H * D * 7 // 2, "num_key_value_heads": H // MISTRAL_GROUP_SIZE, "sliding_window": R}
    return create_model(row, implementation, transformers.AutoModelForCausalLM, config_class, head_dim=D, **fields)


def create_training_case(row, model):
    B, N, R, L, H, D, V = row.get_sizes("BNRLHDV")
    # A learning rate of 0 costs the same, and keeps the loss comparable after any number of rounds.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)
    input_ids = torch.randint(V, (B, N)).to(DEVICE)

    def run_step():
        loss = model(input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    causal_pair_count = (count_window_pairs(N, R - 1) + N) // 2
    work = count_layers_work(row, model.model.layers, L * causal_pair_count) + count_loss_work(B * N, H * D, V, True)
    return EndToEndCase(run_step, functools.partial(assert_same_loss, row.dtype), B * N, lambda _: [(work, 0)])
