"""The Pointer Network of Vinyals et al. (2015)."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.decoding import Decoder, GenerationConfig, Prediction
from summ_ops.models.base import Model, ModelOutput
from summ_ops.models.config import ModelConfig
from summ_ops.models.stepping import RecurrentDecoder, State
from summ_ops.nn import LSTM, Linear, PointerMemory
from summ_ops.nn.initialization import Initializable
from summ_ops.nn.padding import get_left_aligned_positions
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator
from summ_ops.ops.copy_loss import copy_loss
from summ_ops.ops.torch_compat import assert_on_device

__all__ = ["PointerNetwork", "PointerNetworkConfig"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointerNetworkConfig(ModelConfig):
    """The config of `PointerNetwork`. Id 0 is both the start token and EOS, and id i selects the i-th point.

    Attributes:
        task: "tsp" visits each point exactly once. "convex-hull" and "delaunay" only limit the output length.
        embedding_size: The width E of the linear projection of a point's coordinates.
        hidden_size: The width of the encoder and decoder LSTMs.
    """

    vocab_size: int = 1
    pad_token_id: int = 0
    decoder_start_token_id: int = 0
    eos_token_id: int = 0
    task: Literal["convex-hull", "delaunay", "tsp"] = "convex-hull"
    embedding_size: int = 32
    hidden_size: int = 256

    def get_max_answer_length(self, point_count: Any) -> Any:
        """Returns the maximum number of pointers in an answer. `point_count` is an int or a tensor of counts."""
        return {"convex-hull": point_count + 1, "delaunay": 3 * (2 * point_count - 5), "tsp": point_count}[self.task]


class EncodedSources(NamedTuple):
    memory: PointerMemory
    embeddings: Tensor  # [B,1+S,E]: EOS, then the points
    ids: Tensor  # [B,1+S]


class PointerNetwork(Model, Initializable):
    """An LSTM encoder-decoder that maps 2D points to a sequence of their indices. It takes a `PointerNetworkConfig`."""

    architecture = "pointer-network"
    config_class = PointerNetworkConfig
    copies, reads = True, "points"
    config: PointerNetworkConfig

    def __init__(self, config: PointerNetworkConfig) -> None:
        super().__init__(config)
        self.generation_config = GenerationConfig(length_penalty=0.0)
        embedding_size, hidden_size = config.embedding_size, config.hidden_size
        self.embedding = Linear(2, embedding_size)
        # Coordinates in the unit square have a small variance.
        self.embedding.set_initializers(weight=functools.partial(nn.init.normal_, std=3.0))
        self.end = nn.Parameter(torch.empty(embedding_size))
        self.set_initializers(end=nn.init.normal_)
        self.encoder, self.decoder = LSTM(embedding_size, hidden_size), LSTM(embedding_size, hidden_size)
        self.key_projection, self.query_projection = (Linear(hidden_size, hidden_size, bias=False) for _ in range(2))
        self.score_weight = nn.Parameter(torch.empty(hidden_size))
        self.set_initializers(score_weight=functools.partial(nn.init.uniform_, a=-0.5, b=0.5))

    def forward(
        self,
        points: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> ModelOutput:
        """Runs the model with teacher forcing.

        Args:
            points: [B,S,2] coordinates in the unit square.
            attention_mask: [B,S], zero at padding. Defaults to all ones. Indices count from a row's first valid point.
            labels: [B,T] 1-based point indices followed by 0, padded with -100. A tour does not repeat its first point.
            decoder_input_ids: [B,T]. Defaults to 0 followed by the labels, without the last one.

        Returns:
            The loss if `labels` is passed, otherwise `log_probs` [B,T,1+S].
        """
        sources, state = self.encode_source(points, self.get_source_mask(points, attention_mask))
        labels = self.align_labels(points, labels, decoder_input_ids)
        tokens = self.get_decoder_input_ids(points, labels, decoder_input_ids)
        prediction, _ = self.decode_target(tokens, sources, state)
        if labels is None:
            return ModelOutput(log_probs=prediction.log_probs())
        loss = copy_loss(None, None, None, prediction.copy_scores, sources.ids, labels)
        assert_on_device(loss != math.inf, "labels must index valid points from 1, end with 0, and not close a tour.")
        return ModelOutput.from_loss(loss)

    def encode_source(self, points: Tensor, point_mask: Tensor) -> tuple[EncodedSources, State]:
        positions = get_left_aligned_positions(point_mask)
        points, point_mask = points.gather(1, positions[..., None].expand_as(points)), point_mask.gather(1, positions)
        embedded = self.embedding((points - 0.5).where(point_mask[..., None], 0).to(self.end.dtype))
        embedded = torch.cat([self.end.to(embedded.dtype).expand(points.shape[0], 1, -1), embedded], 1)
        mask = F.pad(point_mask, (1, 0), value=True)
        states, hidden, cell = self.encoder(embedded, mask=mask)
        memory = PointerMemory(self.key_projection(states), None, self.score_weight, source_mask=mask)
        ids = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        remaining = self.config.get_max_answer_length(point_mask.sum(1, keepdim=True))
        return EncodedSources(memory, embedded, ids), [hidden, cell, remaining, torch.zeros_like(mask[:, None])]

    def decode_target(self, tokens: Tensor, sources: EncodedSources, state: State) -> tuple[Prediction, State]:
        hidden, cell, remaining, visited = state  # the remaining pointer count is [B*K,1], and `visited` [B*K,1,1+S]
        batch_size, id_count, width = sources.embeddings.shape
        self.check_ids(tokens, "labels or decoder_input_ids", id_count)
        grouped_tokens = tokens.reshape(batch_size, tokens.shape[0] // torch.sym_max(batch_size, 1) * tokens.shape[1])
        indices = grouped_tokens + id_count * torch.arange(batch_size, device=tokens.device)[:, None]
        # The backward of `gather` is nondeterministic on a GPU when a point repeats.
        embedded = F.embedding(indices, sources.embeddings.flatten(0, 1)).view(*tokens.shape, width)
        outputs, hidden, cell = self.decoder(embedded, hidden, cell)
        scores = sources.memory.attend(self.query_projection(outputs)).scores

        remaining, ids = remaining - (tokens > 0).cumsum(1), torch.arange(id_count, device=tokens.device)
        if self.config.task == "tsp":  # EOS is banned until every point has been visited
            banned = visited = visited | (tokens[..., None] == ids).cummax(1).values
            banned[..., 0] = remaining > 0
        else:
            banned = (remaining <= 0)[..., None] & (ids > 0)
        prediction = Prediction(None, scores.masked_fill(banned, -math.inf), sources.ids, extended_size=id_count)
        return prediction, [hidden, cell, remaining[:, -1:], visited[:, -1:]]

    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        return RecurrentDecoder(self.decode_target, *self.encode_source(input_ids, source_mask))

    def generate(self, points: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:  # type: ignore[override]
        """Runs `Model.generate` on `points` [B,S,2]. `max_new_tokens` defaults to the longest answer plus EOS."""
        self.check_source(points)
        if options.get("max_length") is None:
            options.setdefault("max_new_tokens", max(self.config.get_max_answer_length(points.shape[1]), 0) + 1)
        return super().generate(points, attention_mask, **options)

    def check_source(self, input_ids: Tensor) -> ArgumentValidator:
        validator = ArgumentValidator()
        validator.check_tensor("points", input_ids, "BSD", FLOAT_DTYPES)
        if input_ids.shape[2] != 2:
            raise ValueError(f"points must have shape [B, S, 2], not {list(input_ids.shape)}")
        return validator

    def get_source_mask(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        self.check_source(input_ids)
        default_mask = input_ids.new_ones(input_ids.shape[:2], dtype=torch.bool)
        return super().get_source_mask(input_ids, default_mask if attention_mask is None else attention_mask)
