"""Puts summ_ops.nn layers in a custom model, and trains it to copy out-of-vocabulary words.

Each source is noise with a few names in it, which are out of vocabulary. The target is the names, in order.

python examples/own_model.py
"""

import argparse

import torch
from torch import Tensor, nn

from summ_ops.nn import LSTM, CopyHead, PointerAttention, WindowAttention

PAD, START, UNK, FIRST_WORD = range(4)
VOCAB_SIZE, SOURCE_LENGTH, NAME_COUNT = 50, 24, 3


class Model(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCAB_SIZE, width), nn.Embedding(SOURCE_LENGTH, width)
        self.encoder = WindowAttention(width, num_heads=4, radius=SOURCE_LENGTH // 2)
        self.decoder = LSTM(width, width)
        self.attention = PointerAttention(width, width, width, coverage=True)
        self.head = CopyHead(2 * width, VOCAB_SIZE)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self.embedding(ids.where(ids < VOCAB_SIZE, UNK))

    def compute_states(self, source_ids: Tensor, previous_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The copy head's inputs: hidden states [B,T,2E] and copy scores [B,T,S]."""
        mask = source_ids != PAD
        source = self.embed_tokens(source_ids) + self.positions.weight
        source = source + self.encoder(source, mask=mask)
        queries, *_ = self.decoder.read(self.embed_tokens(previous_ids), previous_ids != PAD)
        attended = self.attention(queries, source, source_mask=mask)
        return torch.cat([queries, attended.context], 2), attended.scores

    def forward(self, source_ids: Tensor, target_ids: Tensor) -> Tensor:
        previous_ids = nn.functional.pad(target_ids[:, :-1], (1, 0), value=START)
        return self.head(
            *self.compute_states(source_ids, previous_ids), source_ids, target_ids, source_mask=source_ids != PAD
        )

    @torch.no_grad()
    def generate_greedily(self, source_ids: Tensor) -> Tensor:
        ids = torch.full((len(source_ids), 1), START)
        for _ in range(NAME_COUNT):
            log_probs = self.head.log_probs(
                *self.compute_states(source_ids, ids), source_ids, source_mask=source_ids != PAD
            )
            ids = torch.cat([ids, log_probs[:, -1:].argmax(2)], 1)
        return ids[:, 1:]


def make_batch(batch_size: int) -> tuple[Tensor, Tensor]:
    """Padded sources [B,S] and their names [B,T]. Ids from VOCAB_SIZE up are out-of-vocabulary words."""
    valid_mask = torch.arange(SOURCE_LENGTH) < torch.randint(SOURCE_LENGTH // 2, SOURCE_LENGTH + 1, (batch_size, 1))
    source_ids = torch.randint(FIRST_WORD, VOCAB_SIZE, (batch_size, SOURCE_LENGTH)).where(valid_mask, PAD)
    name_positions = valid_mask.float().multinomial(NAME_COUNT).sort(1).values
    names = VOCAB_SIZE + torch.rand(batch_size, SOURCE_LENGTH).argsort(1)[:, :NAME_COUNT]
    return source_ids.scatter(1, name_positions, names), names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, steps + 1):
        loss = model(*make_batch(32))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    source_ids, names = make_batch(256)
    print(f"names copied in order: {(model.eval().generate_greedily(source_ids) == names).float().mean():.0%}")


if __name__ == "__main__":
    main()
