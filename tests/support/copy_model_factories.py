"""Untrained word-level models with their tokenizer, for the tests of explanations."""

import torch

from summ_ops.models import ARCHITECTURES
from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer

ARCHITECTURE_NAMES = "pointer-generator", "copynet", "ms-pointer", "seq2seq"
ROW = {"source": "The Zork wins the race, and the crowd wins", "knowledge": "Zork the Quux"}


def make_untrained_model(name):
    torch.manual_seed(0)
    tokenizer, model_class = CopyTokenizer(["the", "wins", "and", "far"]), ARCHITECTURES[name]
    return model_class(model_class.config_class(vocab_size=len(tokenizer), embedding_size=8, hidden_size=8)), tokenizer
