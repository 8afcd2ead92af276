"""The base class of all architectures: input validation, the output type and `generate`."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from summ_ops.cuda_graphs import can_capture_graph, round_up_to_bucket
from summ_ops.decoding import Decoder, GenerationConfig, SearchOutput, beam_search
from summ_ops.decoding.hf_options import merge_call_options
from summ_ops.models.common.eval_mode import run_in_eval_mode
from summ_ops.models.common.trainer_interface import TrainerModelInterface
from summ_ops.models.config import ModelConfig
from summ_ops.models.serialization.pretrained import PretrainedModel
from summ_ops.nn.padding import get_left_aligned_positions
from summ_ops.ops.arguments import ID_DTYPES, MASK_DTYPES, ArgumentValidator
from summ_ops.ops.torch_compat import assert_on_device, register_output_type

IGNORE_INDEX = -100
# `Seq2SeqTrainer` passes a whole batch to `generate`, including the arguments that only affect the loss.
_LOSS_ARGUMENTS = ("labels", "label_smoothing", "pseudo_references")
_SEARCH_ARGUMENTS = ("logits_processor", "stopping_criteria", "streamer", "generator")


@register_output_type
class ModelOutput(NamedTuple):
    """The result of `forward`: the losses if labels were passed, otherwise the log-probabilities.

    Attributes:
        loss: The scalar `nll_loss + coverage_loss_weight * coverage_loss + tagger_loss`.
        nll_loss: The mean negative log-likelihood of the labels that are not -100, including label smoothing.
        coverage_loss: The mean coverage loss of the same tokens, or 0 for a model without coverage.
        log_probs: [B,T,V], or [B,T,V+S] for a model that copies.
        logits: [B,T,V], only for a model that reads subwords.
        tagger_loss: The mean loss per source token of a `TopDown` model's importance tagger.
    """

    loss: Tensor | None = None
    nll_loss: Tensor | None = None
    coverage_loss: Tensor | None = None
    log_probs: Tensor | None = None
    logits: Tensor | None = None
    tagger_loss: Tensor | None = None

    @classmethod
    def from_loss(cls, loss: Tensor) -> "ModelOutput":
        """Builds the output of a model whose only loss term is the negative log-likelihood."""
        return cls(loss, loss, torch.zeros_like(loss))


class Model(PretrainedModel, TrainerModelInterface):
    """The base class of every architecture. A subclass implements `forward` and `start_decoding`.

    In shapes, B is the batch size, S the source length, T the target length, V the vocabulary size, and K the number
    of beams per source.

    Attributes:
        copies: Whether ids are extended: `vocab_size + i` is the i-th out-of-vocabulary word of the row's source.
        reads: The input type, from which `summ-ops` selects the tokenizer and the task.
        extra_inputs: The names of the tensor arguments that `generate` passes on to `start_decoding`.
    """

    copies: ClassVar[bool]
    reads: ClassVar[Literal["words", "subwords", "points"]]
    extra_inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        suppressed = {config.pad_token_id, config.decoder_start_token_id}
        if self.copies:
            suppressed.add(config.unk_token_id)
        self.generation_config = GenerationConfig(suppress_tokens=sorted(suppressed - {config.eos_token_id}))

    @property
    def max_source_tokens(self) -> int | None:
        """The maximum source length, or None if there is no limit."""
        return None

    @property
    def max_target_tokens(self) -> int | None:
        """The maximum target length, or None if there is no limit."""
        return None

    @abc.abstractmethod
    def start_decoding(self, input_ids: Tensor, source_mask: Tensor, max_steps: int) -> Decoder:
        """Encodes `input_ids` [B,S] under the boolean `source_mask`, and returns a decoder for `max_steps` steps."""

    @overload
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        return_dict_in_generate: Literal[False] = False,
        **options: Any,
    ) -> Tensor: ...
    @overload
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        return_dict_in_generate: Literal[True],
        **options: Any,
    ) -> SearchOutput: ...
    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        decoder_input_ids: Tensor | None = None,
        return_dict_in_generate: bool = False,
        **options: Any,
    ) -> Tensor | SearchOutput:
        """Generates output sequences by beam search or sampling, with dropout disabled.

        Args:
            input_ids: [B,S] source ids.
            attention_mask: [B,S], zero at padding. Defaults to `input_ids != pad_token_id`.
            decoder_input_ids: [B,P], a prefix for each output. The start token is prepended if it is missing.
            return_dict_in_generate: Whether to return a `SearchOutput`, which adds the scores and lengths.
            **options: The options of `resolve_generation_config`, the tensors named in `extra_inputs`, and the
                `logits_processor`, `stopping_criteria`, `streamer` and `generator` of `beam_search`. `labels` and the
                other arguments of the loss are ignored.

        Returns:
            [B*num_return_sequences,L] padded sequences that begin with the start token, or a `SearchOutput`.

        Raises:
            ValueError: A shape or an option is invalid, or a length exceeds the model's limit.
        """
        source_mask = self.get_source_mask(input_ids, attention_mask)
        if options.pop("synced_gpus", False):
            raise ValueError("synced_gpus=True is not supported: gather a sharded model's weights before generate.")
        options = {name: value for name, value in options.items() if name not in _LOSS_ARGUMENTS}
        inputs = {name: options.pop(name) for name in self.extra_inputs if name in options}
        arguments = {name: value for name in _SEARCH_ARGUMENTS if (value := options.pop(name, None)) is not None}
        defaults, options = merge_call_options(self.generation_config, options)
        start_id = self._get_start_id(options.get("decoder_start_token_id", defaults.decoder_start_token_id))
        prompts = self._build_prompts(input_ids, decoder_input_ids, start_id)
        config = self.resolve_generation_config(prompts.shape[1], generation_config=defaults, **options)
        if config.encoder_no_repeat_ngram_size:
            arguments["encoder_input_ids"] = input_ids.where(source_mask, self.config.pad_token_id)
        input_ids, source_mask = self._pad_to_bucket(input_ids, source_mask)
        max_steps = prompts.shape[1] - 1 + config.max_new_tokens

        def search() -> SearchOutput:
            decoder = self.start_decoding(input_ids, source_mask, max_steps, **inputs)
            return self.run_search(decoder, prompts, config, **arguments)

        output = run_in_eval_mode(self, search)
        return output if return_dict_in_generate else output.sequences

    def run_search(self, decoder: Decoder, prompts: Tensor, config: GenerationConfig, **arguments: Any) -> SearchOutput:
        """Runs the architecture's search algorithm on `decoder`, continuing `prompts` [B,P], as `beam_search` does."""
        eos_token_id, pad_token_id = self.config.eos_token_id, self.config.pad_token_id
        return beam_search(decoder, prompts, config, eos_token_id=eos_token_id, pad_token_id=pad_token_id, **arguments)

    def resolve_generation_config(
        self, prompt_length: int = 1, /, *, ban_unk: bool | None = None, **options: Any
    ) -> GenerationConfig:
        """Returns `generation_config` with `options` applied. Raises ValueError if the model does not support them.

        Args:
            prompt_length: The length of the decoder's prefix, including the start token.
            ban_unk: True adds UNK to `suppress_tokens`, and False removes it.
            **options: Fields of `GenerationConfig`, transformers' `max_length` and `min_length`, and a
                `generation_config`, ours or transformers', which the others override.
        """
        defaults, options = merge_call_options(self.generation_config, options)
        config = defaults.apply_call_options(options, prompt_length)
        self._get_start_id(config.decoder_start_token_id)
        if config.encoder_no_repeat_ngram_size and self.reads == "points":
            raise ValueError(
                f"encoder_no_repeat_ngram_size needs a source of tokens, but a {self.architecture} reads points."
            )
        if ban_unk is not None:
            other_tokens = [token for token in config.suppress_tokens if token != self.config.unk_token_id]
            config = config.replace(suppress_tokens=other_tokens + [self.config.unk_token_id] * bool(ban_unk))
        if self.max_target_tokens and config.max_new_tokens > (limit := self.max_target_tokens - prompt_length + 1):
            raise ValueError(
                f"max_new_tokens must be at most {limit}, the number of target positions after the prompt, "
                f"but is {config.max_new_tokens}."
            )
        return config

    def _get_start_id(self, override: object) -> int:
        if override is None:
            return self.config.decoder_start_token_id
        if type(override) is not int or not 0 <= override < self.config.vocab_size:
            raise ValueError(
                f"decoder_start_token_id must be an id below {self.config.vocab_size}, but is {override!r}."
            )
        return override

    def _pad_to_bucket(self, input_ids: Tensor, source_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Pads a recurrent model's source, so that similar lengths share a CUDA graph. `CachedDecoder` pads its own."""
        if self.reads != "words" or self.max_source_tokens is not None or not can_capture_graph(input_ids.device):
            return input_ids, source_mask
        padding = 0, round_up_to_bucket(input_ids.shape[1]) - input_ids.shape[1]
        padded_ids = nn.functional.pad(input_ids, padding, value=self.config.pad_token_id)
        return padded_ids, nn.functional.pad(source_mask, padding)

    def _build_prompts(self, input_ids: Tensor, prefixes: Tensor | None, start_id: int) -> Tensor:
        start_ids = torch.full((len(input_ids), 1), start_id, device=input_ids.device)
        if prefixes is None:
            return start_ids
        prefixes = self.get_decoder_input_ids(input_ids, None, prefixes)
        self.check_ids(prefixes.clamp(max=self.config.vocab_size - 1) if self.copies else prefixes, "decoder_input_ids")
        has_start = prefixes[:, :1] == start_ids
        if has_start.any() and not has_start.all():
            raise ValueError("Either every row of decoder_input_ids must begin with the start token, or none.")
        return prefixes if has_start.any() else torch.cat([start_ids, prefixes], 1)

    def check_source(self, input_ids: Tensor) -> ArgumentValidator:
        """Validates `input_ids`, and returns a validator in which B and S are bound to its sizes."""
        validator = ArgumentValidator()
        validator.check_tensor("input_ids", input_ids, "BS", ID_DTYPES)
        return validator

    def get_source_mask(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Validates both arguments, and returns the boolean [B,S] mask that is False at padding."""
        return self._get_mask(input_ids, attention_mask, self.check_source(input_ids), "attention_mask", "BS")

    def _get_mask(self, ids: Tensor, mask: Tensor | None, validator: ArgumentValidator, name: str, dims: str) -> Tensor:
        if mask is None:
            return ids != self.config.pad_token_id
        mask = mask.bool() if isinstance(mask, Tensor) else mask
        validator.check_tensor(name, mask, dims, MASK_DTYPES)
        return mask

    def align_labels(self, input_ids: Tensor, labels: Tensor | None, decoder_input_ids: Tensor | None) -> Tensor | None:
        """Returns `labels` [B,T] padded on the right, unless they must stay aligned with `decoder_input_ids`."""
        if labels is None or decoder_input_ids is not None:
            return labels
        self.check_source(input_ids).check_tensor("labels", labels, "BT", ID_DTYPES)
        return labels.gather(1, get_left_aligned_positions(labels != IGNORE_INDEX))

    def get_decoder_input_ids(
        self, input_ids: Tensor, labels: Tensor | None, decoder_input_ids: Tensor | None
    ) -> Tensor:
        """Validates the arguments, and returns `decoder_input_ids` [B,T], by default the labels shifted right."""
        validator = self.check_source(input_ids)
        if labels is not None:
            validator.check_tensor("labels", labels, "BT", ID_DTYPES)
        if decoder_input_ids is not None:
            validator.check_tensor("decoder_input_ids", decoder_input_ids, "BT", ID_DTYPES)
            self.check_right_padded(decoder_input_ids)
        elif labels is not None:
            padded = labels.masked_fill(labels == IGNORE_INDEX, self.config.pad_token_id)
            decoder_input_ids = nn.functional.pad(padded, (1, 0), value=self.config.decoder_start_token_id)[:, :-1]
        else:
            raise ValueError("Pass labels or decoder_input_ids. To summarize, call generate.")
        if decoder_input_ids.shape[1] == 0:
            raise ValueError("labels and decoder_input_ids must have at least one token, but the target length is 0.")
        return decoder_input_ids

    def check_right_padded(self, decoder_input_ids: Tensor) -> None:
        """Asserts that no row begins with padding. The decoder has no mask, so it would read padding as a token."""
        if self.config.pad_token_id != self.config.decoder_start_token_id:
            is_padding = decoder_input_ids == self.config.pad_token_id
            is_left_padded = is_padding[..., :1] & ~is_padding
            assert_on_device(~is_left_padded.any(), "decoder_input_ids must be padded on the right, not on the left.")

    def check_ids(self, ids: Tensor, name: str, vocab_size: int | None = None) -> None:
        """Asserts `0 <= ids < vocab_size` without a host sync. On a GPU, a failure is a device-side assert."""
        size = vocab_size or self.config.vocab_size
        hint = "" if self.copies else f" A {self.architecture} model takes no extended ids: map them to unk_token_id."
        assert_on_device(((ids >= 0) & (ids < size)).all(), f"{name} has an id outside 0..{size - 1}.{hint}")

    def check_labels(self, labels: Tensor) -> None:
        """Asserts that each label is -100 or in the vocabulary, for a model that does not copy."""
        self.check_ids(labels.masked_fill(labels == IGNORE_INDEX, 0), "labels")

    def sanitize_ids(self, ids: Tensor, name: str, mask: Tensor | None = None, vocab_size: int | None = None) -> Tensor:
        """Returns validated ids for an embedding: the pad token where `mask` is False, and UNK for an extended id."""
        if mask is not None:
            ids = ids.where(mask, self.config.pad_token_id)
        if self.copies:
            ids = ids.masked_fill(ids >= self.config.vocab_size, self.config.unk_token_id)
        self.check_ids(ids, name, vocab_size)
        return ids


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean of `values` where `mask` is True, or 0 if `mask` is all False."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)
