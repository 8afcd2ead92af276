"""Adapters from a model's step function to the `Decoder` protocol that a search calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.cuda_graphs import can_capture_graph, round_up_to_bucket
from summ_ops.decoding import Prediction
from summ_ops.nn import BeamCache, Padding, PointerMemory, SourceCache
from summ_ops.nn.kv_cache import update_static_buffer

type State = Sequence[Tensor]  # a recurrent decoder's tensors, with one row per beam
type RecurrentStep = Callable[..., tuple[Prediction, Sequence[Any]]]
type CachedStep = Callable[[Tensor, BeamCache, SourceCache], Tensor]
_MAX_CACHED_STEPS = 65_536
_CPU_MICROBATCH_TOKENS = 1024


class RecurrentDecoder:
    """A `Decoder` for a model whose step function returns its next state.

    Args:
        step: `step(tokens [B*K,1], sources, state) -> (prediction, state)`.
        sources: A named tuple of tensors and `PointerMemory` objects, with one row per source.
        state: The initial state: tensors with one row per source, which `reorder` expands to one per beam.
        replayable: Whether a CUDA graph can capture `step`: the state's shapes are fixed, and there is no host sync.
    """

    def __init__(self, step: RecurrentStep, sources: Any, state: Sequence[Any], *, replayable: bool = True) -> None:
        self._step_function, self.sources, self.state, self.replayable = step, sources, list(state), replayable

    def step(self, tokens: Tensor) -> Prediction:
        prediction, state = self._step_function(tokens[:, None], self.sources, self.state)
        self._update_state(state)
        return prediction

    def reorder(self, parents: Tensor) -> None:
        self._update_state([field.index_select(0, parents) for field in self.state])

    def _update_state(self, state: Sequence[Tensor]) -> None:
        if self.replayable:
            state = [update_static_buffer(old, new) for old, new in zip(self.state, state, strict=True)]
        self.state = list(state)

    def keep_sources(self, sources: Tensor) -> None:
        rows = (field.select(sources) if isinstance(field, PointerMemory) else field[sources] for field in self.sources)
        self.sources = type(self.sources)(*rows)


class CachedDecoder:
    """A `Decoder` for a Transformer, with a preallocated self-attention KV cache.

    Args:
        step: `step(tokens [B*K], kv_cache, source) -> logits [B*K,V]`.
        source: The encoder's output.
        max_steps: The number of steps to allocate the KV cache for. More than 65,536 raises ValueError.
    """

    replayable = True

    def __init__(self, step: CachedStep, source: SourceCache, max_steps: int) -> None:
        if max_steps > _MAX_CACHED_STEPS:
            raise ValueError(
                f"max_new_tokens plus the length of decoder_input_ids must be at most {_MAX_CACHED_STEPS:,}, "
                f"but is {max_steps:,}: the KV cache is preallocated for all steps."
            )
        if can_capture_graph(source.states.device):  # sources of similar sizes then share a graph
            (token_count, _), (_, length) = source.states.shape, source.index.shape
            source.states = F.pad(source.states, (0, 0, 0, round_up_to_bucket(token_count) - token_count))
            source.index = F.pad(source.index, (0, round_up_to_bucket(length) - length), value=-1)
        self._step_function, self.source = step, source
        self.kv_cache = BeamCache(len(source), max_steps, source.states.device)

    def step(self, tokens: Tensor) -> Prediction:
        self.kv_cache.advance()
        return Prediction(self._step_function(tokens, self.kv_cache, self.source)[:, None])

    def reorder(self, parents: Tensor) -> None:
        self.kv_cache.reorder(parents)

    def keep_sources(self, sources: Tensor) -> None:
        self.source.keep(sources)


def build_source_cache(encode: Callable[..., Tensor], input_ids: Tensor, mask: Tensor, **inputs: Tensor) -> SourceCache:
    """Runs `encode(input_ids, mask, padding, **inputs)` on [B,S] tensors, and caches its output for a search.

    On a CPU it runs in micro-batches, each trimmed to its longest row, so that the activations fit in the CPU cache.
    """
    batch_size, length = input_ids.shape
    microbatch_size = max(_CPU_MICROBATCH_TOKENS // max(length, 1) if input_ids.is_cpu else batch_size, 1)
    states = []
    for start in range(0, max(batch_size, 1), microbatch_size):
        rows = slice(start, start + microbatch_size)
        valid_columns = mask[rows].any(0).nonzero()
        index = rows, slice(int(valid_columns[-1]) + 1 if len(valid_columns) else 0)
        extra_inputs = {name: tensor[index] for name, tensor in inputs.items()}
        encoded = encode(input_ids[index], mask[index], Padding(mask[index], allow_sync=True), **extra_inputs)
        states.append(encoded.flatten(0, -2))
    return SourceCache(torch.cat(states), mask)
