"""Limits on input sizes. Each is well above realistic use, and is checked before the work starts."""

MAX_CHARACTERS = 50_000_000  # per line, cell, JSON row or document
MAX_UNCHUNKED_TOKENS = 1_000_000  # per source, for a model without a position limit
MAX_NEW_TOKENS = 100_000
MAX_BEAMS = 4_096  # also limits num_return_sequences
MAX_VOCAB_SIZE = 4_000_000
MAX_HIDDEN_SIZE, MAX_LAYERS = 16_384, 256
MAX_POINTS, MAX_CITIES = 10_000, 200  # per geometry problem, and per TSP instance that is solved exactly
MAX_WORD_PAIRS = 100_000_000  # summary words times reference words, the size of ROUGE-L's LCS table


def check_size(name: str, size: float, max_size: int) -> None:
    if size > max_size:
        raise ValueError(f"{name} can be at most {max_size:,}, not {size:,}")


def create_length_error(location: str, unit: str) -> ValueError:
    return ValueError(f"{location}: {unit} can hold at most {MAX_CHARACTERS:,} characters; split this one")
