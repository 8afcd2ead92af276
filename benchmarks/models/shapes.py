"""Sizes, a training step and work estimates for the Transformer benchmarks."""

import torch

from benchmarks.harness.cases import DEVICE
from benchmarks.harness.roofline import count_dot_attention_work, count_linear_work, count_window_pairs

WIDE_SHAPE = "B4 T12 S64 L2 E192 H4 V4000"


def get_config_fields(row):
    """Returns the config fields that summ_ops and transformers have in common."""
    L, E, H, V = row.get_sizes("LEHV")
    stack_fields = {"layers": L, "attention_heads": H, "ffn_dim": 4 * E}
    fields = {f"{stack}_{name}": value for stack in ("encoder", "decoder") for name, value in stack_fields.items()}
    return fields | {"d_model": E, "vocab_size": V}


def create_training_call(model, input_ids, labels):
    """The call runs forward and backward with dropout, but returns the deterministic loss without dropout."""
    batch = {"input_ids": input_ids, "attention_mask": input_ids != 1, "labels": labels}
    batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
    with torch.no_grad():
        loss = model.eval()(**batch).loss.item()

    def run_step():
        model.train()(**batch).loss.backward()
        model.zero_grad()
        return loss

    return run_step


def count_attention_work(config, pair_count, backward):
    head_count = config.encoder_attention_heads
    return count_dot_attention_work(head_count * pair_count, config.d_model // head_count, backward)


def count_feed_forward_matrices(config):
    return 3 if getattr(config, "is_gated_act", False) else 2


def count_encoder_layer_work(config, token_count, pair_count, backward):
    weight_count = config.d_model * (4 * config.d_model + count_feed_forward_matrices(config) * config.encoder_ffn_dim)
    return count_linear_work(token_count, weight_count, backward) + count_attention_work(config, pair_count, backward)


def count_source_work(config, lengths, backward):
    """BART's encoder, and the projections of its states into each decoder layer."""
    window = getattr(config, "attention_window", None)
    pair_count = sum(count_window_pairs(n, window // 2) if window else n * n for n in lengths)
    layer = count_encoder_layer_work(config, sum(lengths), pair_count, backward)
    projection = count_linear_work(sum(lengths), 2 * config.d_model**2, backward)
    return layer * config.encoder_layers + projection * config.decoder_layers


def count_step_weights(config):
    """Counts the weights that one decoding step reads."""
    layer = config.d_model * (6 * config.d_model + count_feed_forward_matrices(config) * config.decoder_ffn_dim)
    return config.decoder_layers * layer + config.d_model * config.vocab_size


def list_search_phases(config, lengths, step_counts, beam_count, dtype):
    """The encoder, then each step. A step reads the weights, and the keys and values of each unfinished source."""
    cache_dtype = torch.float32 if dtype == torch.int8 else dtype
    phases = [(count_source_work(config, lengths, False), 0)]
    for step in range(max(step_counts)):
        key_counts = [length + step for length, count in zip(lengths, step_counts, strict=True) if count > step]
        work = count_linear_work(beam_count * len(key_counts), count_step_weights(config), False)
        work += count_attention_work(config, beam_count * sum(key_counts), False) * config.decoder_layers
        cache_bytes = 2 * config.d_model * config.decoder_layers * sum(key_counts) * cache_dtype.itemsize
        phases.append((work, count_step_weights(config) * dtype.itemsize + cache_bytes))
    return phases
