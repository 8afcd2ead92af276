"""Batched greedy search, beam search and sampling for any model that implements `Decoder`."""

from summ_ops.decoding.config import GenerationConfig
from summ_ops.decoding.decoder import Decoder, Prediction
from summ_ops.decoding.graph_cache import clear_graph_cache
from summ_ops.decoding.search import SearchOutput, beam_search
from summ_ops.decoding.step import Candidates, decode_step
from summ_ops.decoding.synchronous import synchronous_search

__all__ = [
    "Candidates",
    "Decoder",
    "GenerationConfig",
    "Prediction",
    "SearchOutput",
    "beam_search",
    "clear_graph_cache",
    "decode_step",
    "synchronous_search",
]
