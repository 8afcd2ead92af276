"""Tiny random Transformers, and batches for them."""

import torch

from summ_ops.models import Bart, BartConfig, TopDown, TopDownConfig

BOS, PAD, EOS, UNK = range(4)
VOCAB_SIZE = 24
BART_FIELDS = {
    "vocab_size": VOCAB_SIZE,
    "d_model": 16,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
    "max_position_embeddings": 48,
    "dropout": 0.0,
}


@torch.no_grad()
def randomize_weights(model, std=0.3):
    """Randomizes all weights, including norms and biases, so that every term of the equations affects the output."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_norm_gain = "norm" in name and name.endswith("weight")
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * std + is_norm_gain)
    return model.eval()


TOP_DOWN_SIZES = {
    "radius": 3,
    "kernel_size": 5,
    "stride": 3,
    "top_down_layers": 2,
    "segment_layers": 1,
    "max_source_positions": 99,
}


def make_tiny_bart(device="cpu", dtype=torch.float64, **fields):
    """The EOS bias makes the generated sequences end at different lengths."""
    model = randomize_weights(Bart(BartConfig(**BART_FIELDS | fields)))
    model.logits_bias[EOS] = 1.5
    model.generation_config = model.generation_config.replace(max_new_tokens=12)
    return model.to(device, dtype)


def make_sources(lengths, device="cpu"):
    rows = [
        torch.randint(4, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(length)) for length in lengths
    ]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


def make_seq2seq_batch(lengths=(17, 3, 9), device="cpu"):
    input_ids = make_sources(lengths, device)
    labels = make_sources([2 + length % 5 for length in lengths], device)
    return {
        "input_ids": input_ids,
        "attention_mask": input_ids != PAD,
        "labels": labels.masked_fill(labels == PAD, -100),
    }


def make_tiny_top_down(device="cpu", dtype=torch.float64, **fields):
    return randomize_weights(TopDown(TopDownConfig(**BART_FIELDS | TOP_DOWN_SIZES | fields))).to(device, dtype)
