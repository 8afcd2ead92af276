"""A custom PyTorch loop that trains any architecture, here on a generated task.

python examples/training_loop.py ARCHITECTURE [--steps N]
"""

import argparse

import torch
from torch import Tensor

from summ_ops.models import ARCHITECTURES, Model

VOCAB_SIZE, LENGTH = 40, 6
SIZES = {  # each config takes the fields that it has
    **dict.fromkeys(("embedding_size", "hidden_size", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("top_down_layers", "segment_layers", "source_layers"), 1),
    **dict.fromkeys(("vocab_size", "source_vocab_size"), VOCAB_SIZE),
    "classes": ["even", "odd"],
    "streams": "independent",  # "synchronous" also takes pseudo_references
}


def make_batch(model: Model, batch_size: int) -> tuple[Tensor, Tensor]:
    """Inputs and labels. A generative model learns to reverse its source, or to sort its points."""
    ids, end = (
        torch.randint(5, VOCAB_SIZE, (batch_size, LENGTH)),
        torch.full((batch_size, 1), model.config.eos_token_id),
    )
    match model.architecture:
        case "pointer-network":
            points = torch.rand(batch_size, LENGTH, 2)
            return points, torch.cat([points[..., 0].argsort() + 1, end], 1)
        case "bart-classifier":
            return torch.cat([ids, end], 1), ids[:, 0] % 2
        case "bart-tagger":
            return ids, ids % 2
        case "bart-spans":
            return ids, ids.argmax(1, keepdim=True).expand(-1, 2)
    return ids, torch.cat([ids.flip(1), end], 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("architecture", choices=ARCHITECTURES)
parser.add_argument("--steps", type=int, default=300)
arguments = parser.parse_args()

torch.manual_seed(0)
device, model_class = "cuda" if torch.cuda.is_available() else "cpu", ARCHITECTURES[arguments.architecture]
fields = model_class.config_class.__dataclass_fields__.keys() - (
    {"vocab_size"} if model_class.reads == "points" else set()
)
model = model_class(model_class.config_class(**{name: size for name, size in SIZES.items() if name in fields})).to(
    device
)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

for step in range(1, arguments.steps + 1):
    inputs, labels = make_batch(model, 32)
    loss = model(inputs.to(device), labels=labels.to(device)).loss
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizer.step()
    if step in (1, arguments.steps) or step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
