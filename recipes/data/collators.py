"""Collators for pretraining, usable with a `DataLoader`, a Hugging Face trainer and `summ-ops pretrain`."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from summ_ops.models.base import IGNORE_INDEX
from summ_ops.models.language_model import Objective
from summ_ops.recipes.noise import Noise, SentencePermutation, TextInfilling, Vocabulary

OBJECTIVES = (*get_args(Objective), "masked-seq2seq")
_TARGET_FRACTIONS = {"permuted-lm": 1 / 6, "masked-lm": 0.15, "multitask-masked-lm": 0.15, "masked-seq2seq": 0.5}

Feature = Mapping[str, Any] | Sequence[int] | Tensor


class Collator(abc.ABC):
    def __init__(self, tokenizer: Any, seed: int | None) -> None:
        self.vocabulary, self.seed, self._call_count = Vocabulary(tokenizer), seed, 0
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self.pad_id = backend.token_to_id(getattr(tokenizer, "pad_token", None) or "<pad>")
        if self.pad_id is None:
            raise ValueError("the tokenizer has no pad token")

    @abc.abstractmethod
    def _build_row(self, ids: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the unpadded model inputs for one text. `ids` includes BOS and EOS."""

    def __call__(self, features: Sequence[Feature]) -> dict[str, Tensor]:
        """Builds a padded batch.

        Args:
            features: Each text's ids, including BOS and EOS, or a mapping with them under `input_ids`. Padding is
                removed.

        Returns:
            int64 tensors: `input_ids` and `attention_mask` [B,S], `labels` [B,T] padded with -100, and any further
            inputs of the objective.

        Raises:
            ValueError: A text has ids outside the vocabulary, lacks BOS or EOS, or exceeds `max_length`.
        """
        generator, rows = self._create_generator(), []
        for feature in features:
            ids = np.asarray(feature["input_ids"] if isinstance(feature, Mapping) else feature, dtype=np.int64)
            ids, special = ids[ids != self.pad_id], self.vocabulary.is_special
            if len(ids) < 2 or ids.min() < 0 or ids.max() >= len(special) or not (special[ids[0]] and special[ids[-1]]):
                raise ValueError("each text must be the tokenizer's ids, between its start and end tokens")
            rows.append(self._build_row(ids, generator))
        padding = {"input_ids": self.pad_id, "labels": IGNORE_INDEX}
        batch = {name: _pad_rows([row[name] for row in rows], padding.get(name, 0)) for name in rows[0]}
        return batch | {"attention_mask": (batch["input_ids"] != self.pad_id).long()}

    def _create_generator(self) -> np.random.Generator:
        if self.seed is None:
            return np.random.default_rng(int(torch.randint(2**62, ())))
        # In each epoch, DataLoader workers start from copies of this object, so only their own seeds differ.
        worker = get_worker_info()
        self._call_count += 1
        return np.random.default_rng([self.seed, self._call_count, worker.seed if worker else 0])


class DenoisingCollator(Collator):
    """Builds batches for BART's denoising objective, with noised `input_ids` and the original texts as `labels`.

    Args:
        tokenizer: A `SubwordTokenizer`, a fast tokenizer from transformers, or a `tokenizers.Tokenizer`.
        noises: The noise functions, applied in order. The default is bart-large's: sentence permutation, then infilling
            of 30% of the tokens.
        max_length: The model's number of positions. Inserted masks never make a text longer than this.
        seed: By default the noise follows `torch.manual_seed`, so a trainer that restores that state resumes it too.

    Raises:
        TypeError: `tokenizer` is not backed by the `tokenizers` library.
        ValueError: `tokenizer` has no pad token, or no mask token for a noise that needs one.
    """

    def __init__(
        self, tokenizer: Any, noises: Sequence[Noise] | None = None, *, max_length: int = 1024, seed: int | None = None
    ) -> None:
        super().__init__(tokenizer, seed)
        self.noises: list[Noise] = [SentencePermutation(), TextInfilling()] if noises is None else list(noises)
        self.max_length = max_length
        # Builds the vocabulary's lookup tables once, before DataLoader workers copy this object.
        self._build_row(self.vocabulary.ordinary_ids[:3], np.random.default_rng(0))

    def _build_row(self, ids: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
        if len(ids) > self.max_length:
            raise ValueError(f"a text has {len(ids):,} tokens, but max_length is {self.max_length:,}")
        tokens = ids[1:-1]
        for noise in self.noises:
            tokens = noise(tokens, self.vocabulary, generator)
        if (excess_count := len(tokens) + 2 - self.max_length) > 0:
            tokens = np.delete(tokens, np.flatnonzero(tokens == self.vocabulary.mask_id)[:excess_count])
        return {"input_ids": np.concatenate([ids[:1], tokens[: self.max_length - 2], ids[-1:]]), "labels": ids}


class ObjectiveCollator(Collator):
    """Builds batches for the five objectives that Lewis et al. (2019) compare BART with.

    "masked-seq2seq" trains a `Bart`. The others train a `LanguageModel`, and add `target_positions` [B,T] and, except
    for "language-model", `ranks` [B,S]. The model masks the tokens at `target_positions` itself.

    Args:
        tokenizer: As for `DenoisingCollator`.
        objective: "language-model", "permuted-lm", "masked-lm", "multitask-masked-lm" or "masked-seq2seq".
        seed: As for `DenoisingCollator`.

    Raises:
        ValueError: `objective` is unknown, or `tokenizer` has no pad token.
    """

    def __init__(self, tokenizer: Any, objective: str, *, seed: int | None = None) -> None:
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}")
        super().__init__(tokenizer, seed)
        self.objective = objective

    def _build_row(self, ids: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
        positions = np.arange(len(ids))
        if self.objective == "language-model":
            return {"input_ids": ids, "labels": ids[1:], "target_positions": positions[1:]}
        count = math.ceil(round(_TARGET_FRACTIONS[self.objective] * (len(ids) - 2), 9))
        if self.objective == "masked-seq2seq":
            span = (positions >= (start := generator.integers(1, len(ids) - count))) & (positions < start + count)
            labels = np.concatenate([ids[:1], ids[span], ids[-1:]])
            return {"input_ids": np.where(span, self.vocabulary.mask_id, ids), "labels": labels}

        targets, ranks = generator.permutation(positions[1:-1])[:count], np.zeros_like(positions)
        if self.objective == "permuted-lm":
            ranks[targets] = np.arange(1, count + 1)
        elif self.objective == "multitask-masked-lm":
            prefix = np.where(positions < len(ids) / 2, 0, positions)
            ranks = [positions, -positions, ranks, ranks, prefix, prefix][generator.integers(6)]
        return {"input_ids": ids, "labels": ids[targets], "target_positions": targets, "ranks": ranks}


def _pad_rows(rows: Sequence[np.ndarray], value: int) -> Tensor:
    padded = np.full((len(rows), max(1, *map(len, rows))), value, dtype=np.int64)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return torch.from_numpy(padded)
