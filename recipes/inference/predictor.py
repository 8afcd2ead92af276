"""The base class of inference: loads a model, and streams documents through it in batches."""

import abc
import collections
import dataclasses
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch

from summ_ops.decoding import GenerationConfig
from summ_ops.models import Bart, Model
from summ_ops.nn.int8 import is_int8
from summ_ops.ops.arguments import check_count
from summ_ops.recipes.checkpoint import load_checkpoint
from summ_ops.recipes.data.batching import batch_by_token_budget
from summ_ops.recipes.data.documents import Document, convert_to_rows
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.inference.loading import load_any_checkpoint
from summ_ops.recipes.tasks.base import Task
from summ_ops.recipes.tasks.registry import get_model_task, get_task
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.utils import size_limits
from summ_ops.recipes.utils.devices import choose_device, get_gpu_memory

_BATCH_TOKENS = 16_384
_BATCH_ROWS, _BATCH_BEAMS = 64, 1_024
# Documents are sorted by length within a window of a few batches, which bounds memory use and latency.
_WINDOW_CHARACTERS = 200_000
_WINDOW_DOCUMENTS = 256
# On a GPU these five limits scale with its memory. Unscaled, they suit bart-large with this much free memory.
_REFERENCE_MEMORY_BYTES = 8 << 30
_MIN_BATCH_SCALE, _MAX_BATCH_SCALE = 1 / 16, 4
# By `Task.output_type`. They are named as strings because their modules import this one.
_PREDICTOR_CLASSES = {"text": "summarizer:Summarizer", "labels": "labeler:Labeler", "points": "solver:Solver"}

FinishReason = Literal["stop", "length", "empty"]
Input = tuple[str, str]  # a document, and its knowledge or question


@dataclasses.dataclass(frozen=True)
class ChunkSummary:
    """The result for one chunk of a long document.

    Attributes:
        start: The index of the chunk's first character in the document.
        end: The index after its last character.
        text: The summary of `document[start:end]`, or its translation.
        finish_reason: As in `Summary`.
    """

    start: int
    end: int
    text: str
    finish_reason: FinishReason


@dataclasses.dataclass(frozen=True)
class Summary:
    """The result for one document.

    Attributes:
        text: The summary, or for other tasks the translation, class, tags or answer.
        tokens_read: The number of the document's tokens that were read, including the start and end tokens.
        finish_reason: "stop" if the model ended the text, and "length" if a length limit ended it or the summary of
            any chunk or chapter. It is "empty" if the source has no tokens, or if no sequence satisfies the search
            options.
        score: The log-probability, divided by the length to the power `length_penalty` for generated text.
        alternatives: The remaining results, if `num_return_sequences` is above 1.
        ids: The generated ids, beginning with the start token, if a single search produced the text.
        chunks: The result for each chunk, in order, if the document was read in chunks.
    """

    text: str
    tokens_read: int
    finish_reason: FinishReason
    score: float = dataclasses.field(default=-math.inf, compare=False)
    alternatives: tuple["Summary", ...] = ()
    ids: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)
    chunks: tuple[ChunkSummary, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def replace_tokens_read(self, token_count: int) -> Self:
        """Returns a copy with `tokens_read` set to `token_count`, in the alternatives too."""
        alternatives = tuple(alternative.replace_tokens_read(token_count) for alternative in self.alternatives)
        return dataclasses.replace(self, tokens_read=token_count, alternatives=alternatives)

    def inherit_finish_reason(self, is_input_cut: bool) -> Self:
        """Returns a copy that reports "length" if a length limit ended a result that this one was made from."""
        if self.finish_reason == "empty" or not is_input_cut:
            return self
        alternatives = tuple(dataclasses.replace(other, finish_reason="length") for other in self.alternatives)
        return dataclasses.replace(self, finish_reason="length", alternatives=alternatives)


EMPTY_SUMMARY = Summary("", 0, "empty")
PredictFunction = Callable[[Sequence[Input]], list[Summary]]


class Predictor(abc.ABC):
    """Runs a trained model on documents. `Predictor.from_pretrained` returns the subclass for the model's task.

    Args:
        model: The model, which is put in evaluation mode.
        tokenizer: The model's tokenizer.

    Raises:
        ValueError: The model's task needs a different subclass.
    """

    _accepts_transformers_models: ClassVar[bool] = True

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if not isinstance(self, expected := _get_predictor_class(model)):
            raise ValueError(
                f"a {_get_model_name(model)} model needs a {expected.__name__}, not a {type(self).__name__}"
            )
        self.model, self.task = model.eval(), _get_task(model)
        self.tokenizer: Any = tokenizer

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | Path, *, device: str | torch.device | None = None, **options: Any
    ) -> Self:
        """Loads a model and its tokenizer, through transformers if this library does not implement the model.

        Args:
            name_or_folder: A checkpoint directory, or a model name on the Hugging Face Hub.
            device: The device to run on. The default is a GPU if one is available, except with `dtype="int8"`.
            **options: The options of `Model.from_pretrained`, such as `dtype`.

        Returns:
            An instance of this class or, when called on `Predictor`, of the subclass for the model's task.

        Raises:
            FileNotFoundError: The checkpoint or its tokenizer is missing.
            ModuleNotFoundError: The model needs transformers, which is not installed.
            ValueError: The checkpoint is corrupt or does not suit this class, or `device` is unusable.
        """
        device = choose_device("cpu" if device is None and is_int8(options.get("dtype")) else device)
        if cls._accepts_transformers_models:
            model, tokenizer = load_any_checkpoint(name_or_folder, device, **options)
        else:
            model, tokenizer = load_checkpoint(name_or_folder, **options)
        predictor_class: Any = _get_predictor_class(model) if cls is Predictor else cls
        return predictor_class(model.to(device), tokenizer)

    def summarize(self, documents: Document | Iterable[Document], **options: Any) -> list[Summary]:
        """Returns the results of `stream` as a list. It has the same arguments and errors."""
        return list(self.stream(documents, **options))

    def stream(
        self,
        documents: Document | Iterable[Document],
        *,
        column: str = "source",
        second_column: str | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Summary]:
        """Processes documents lazily, holding only a few batches in memory.

        Args:
            documents: A text, the `Path` of a file or directory, an open text file, a row, or an iterable of them.
            column: The column of a row's text.
            second_column: The column of a row's knowledge or question, if not "knowledge" or "question".
            batch_size: The maximum number of documents to read before producing results.
            **options: The options that the subclass lists.

        Returns:
            An iterator with one result for each document, in order.

        Raises:
            TypeError: A document has an unsupported type.
            ValueError: An option or a document is invalid. The results before an invalid document are still produced.
        """
        predict = self._build_predict_function(**options)
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        text_offsets: collections.deque[int] = collections.deque()  # of the rows that await their results

        def read_input(row: Row) -> Input:
            text_offsets.append(row.text_offset)
            return self._read_input(row, column, second_column)

        inputs = map(read_input, convert_to_rows(documents, column, second_column))
        scale = self._compute_batch_scale()
        windows = _split_windows(inputs, batch_size or int(scale * _WINDOW_DOCUMENTS), int(scale * _WINDOW_CHARACTERS))
        return (_shift_chunks(result, text_offsets.popleft()) for window in windows for result in predict(window))

    @property
    def device(self) -> torch.device:
        """The device of the model's parameters."""
        return next(self.model.parameters()).device

    @abc.abstractmethod
    def _build_predict_function(self, **options: Any) -> PredictFunction:
        """Validates `options`, and returns the function that processes one window of inputs."""

    def _read_input(self, row: Row, column: str, second_column: str | None) -> Input:
        source = row.get_text(column, "column=", self.task.source_separator)
        if second_column and not self.task.second_column:
            raise ValueError(f"a {_get_model_name(self.model)} model reads no knowledge or question")
        return source, self.task.read_second_text(row, second_column, self.model.config)

    def _reject_options(self, names: Iterable[str]) -> None:
        for name in names:
            raise ValueError(f"{name} does not apply to a {_get_model_name(self.model)} model")

    @staticmethod
    def _check_search_limits(config: GenerationConfig) -> GenerationConfig:
        size_limits.check_size("num_beams", config.num_beams, size_limits.MAX_BEAMS)
        size_limits.check_size("num_return_sequences", config.num_return_sequences, size_limits.MAX_BEAMS)
        size_limits.check_size("max_new_tokens", config.max_new_tokens, size_limits.MAX_NEW_TOKENS)
        return config

    def _split_batches(self, lengths: Sequence[int], beam_count: int = 1) -> Iterator[list[int]]:
        """Yields batches of the indices of the non-empty sources, longest first."""
        scale = self._compute_batch_scale()
        max_rows = max(int(scale * min(_BATCH_ROWS, _BATCH_BEAMS / beam_count)), 1)
        indices = [index for index, length in enumerate(lengths) if length]
        for rows in batch_by_token_budget([lengths[index] for index in indices], int(scale * _BATCH_TOKENS), max_rows):
            yield [indices[row] for row in rows]

    def _compute_batch_scale(self) -> float:
        """A power of two, from the GPU memory that the weights leave free."""
        if (memory := get_gpu_memory(self.device)) is None:
            return 1.0
        free_bytes = memory - sum(weight.nbytes for weight in self.model.parameters())
        scale = min(max(free_bytes / _REFERENCE_MEMORY_BYTES, _MIN_BATCH_SCALE), _MAX_BATCH_SCALE)
        return 2.0 ** math.floor(math.log2(scale))


def _shift_chunks(summary: Summary, offset: int) -> Summary:
    chunks = (dataclasses.replace(x, start=x.start + offset, end=x.end + offset) for x in summary.chunks)
    return dataclasses.replace(summary, chunks=tuple(chunks)) if offset else summary


def _get_task(model: Any) -> Task:
    """A model of transformers reads its rows and is scored as BART is."""
    return get_model_task(model) if isinstance(model, Model) else get_task(Bart, None)


def _get_model_name(model: Any) -> str:
    return model.architecture if isinstance(model, Model) else model.config.model_type


def _get_predictor_class(model: Model) -> type[Predictor]:
    return pkgutil.resolve_name(f"{__package__}.{_PREDICTOR_CLASSES[_get_task(model).output_type]}")


def _split_windows(inputs: Iterable[Input], max_documents: int, max_characters: int) -> Iterator[list[Input]]:
    window: list[Input] = []
    character_count = 0
    try:
        for texts in inputs:
            window.append(texts)
            character_count += sum(map(len, texts))
            if character_count >= max_characters or len(window) == max_documents:
                yield window
                window, character_count = [], 0
    except (OSError, TypeError, ValueError):  # the documents before an invalid one still get their results
        yield window
        raise
    yield window
