"""A decoder with a five-token vocabulary whose search results can be computed exactly."""

import torch

from summ_ops.decoding import GenerationConfig, Prediction, beam_search

PAD, START, END, A, B = range(5)


class MarkovDecoder:
    """For source b, token j follows token i with probability `tables[b, i, j]`."""

    def __init__(self, tables, device):
        self.tables, self.row_counts = tables.to(device), []

    def step(self, tokens):
        self.row_counts.append(len(tokens))
        sources = torch.arange(len(tokens), device=tokens.device) // max(len(tokens) // max(len(self.tables), 1), 1)
        return Prediction(self.tables[sources, tokens].log()[:, None])

    def reorder(self, parents):
        pass

    def keep_sources(self, sources):
        self.tables = self.tables[sources]


def make_table(transitions):
    """Returns a transition matrix. A token that is not in `transitions` is always followed by the end token."""
    probabilities = torch.zeros(5, 5, dtype=torch.float64)
    for token in range(5):
        for next_token, probability in transitions.get(token, {END: 1}).items():
            probabilities[token, next_token] = probability
    return probabilities


def run_search(decoder, **options):
    starts = torch.full((len(decoder.tables),), START, device=decoder.tables.device)
    return beam_search(decoder, starts, GenerationConfig(**options), eos_token_id=END, pad_token_id=PAD)
