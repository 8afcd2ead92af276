"""`save_pretrained` and `from_pretrained`: locating a checkpoint, and building a model from it."""

import abc
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from summ_ops.decoding import GenerationConfig
from summ_ops.io import checkpoint_files, hub
from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE
from summ_ops.io.weight_files import LazyWeight, count_elements
from summ_ops.models.config import ModelConfig
from summ_ops.models.serialization import checkpoint
from summ_ops.models.serialization.checkpoint import FORMAT_VERSION, CheckpointContents, WeightsError
from summ_ops.models.serialization.converters import CONVERTERS, find_architecture
from summ_ops.nn.int8 import install_int8_weight, is_int8
from summ_ops.ops.arguments import FLOAT_DTYPES
from summ_ops.ops.int8_linear import Int8Weight


class UnsupportedModelError(ValueError):
    """config.json has a `model_type` of transformers that has no converter."""


class PretrainedModel(nn.Module, abc.ABC):
    """A module that saves and loads its config, its default generation options and its weights.

    Attributes:
        architecture: The model's name in `ARCHITECTURES`, in config.json and on the command line.
        config_class: The type of `config`. The constructor raises TypeError for another type.
        generation_config: The default options of `generate`.
    """

    architecture: ClassVar[str]
    config_class: ClassVar[type[ModelConfig]]
    generation_config: GenerationConfig

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if not isinstance(config, self.config_class):
            raise TypeError(f"{type(self).__name__} takes a {self.config_class.__name__}, not {type(config).__name__}.")
        self.config = config

    @abc.abstractmethod
    def resolve_generation_config(self, prompt_length: int = 1, /, **options: Any) -> GenerationConfig:
        """Returns `generation_config` with `options` applied. Raises ValueError if the model does not support them."""

    def save_pretrained(self, folder: str | os.PathLike[str], *, state_dict: dict[str, Tensor] | None = None) -> None:
        """Writes config.json, generation_config.json and model.safetensors. A failed write replaces none of them.

        Args:
            folder: The output directory, which is created if necessary. Other files in it are not modified.
            state_dict: The weights to save instead of the model's, such as the gathered weights of a sharded model.
        """
        config = {"architecture": self.architecture, "format_version": FORMAT_VERSION} | dataclasses.asdict(self.config)
        contents = CheckpointContents(config, self.generation_config.to_dict(), state_dict or self.state_dict())
        converter = CONVERTERS.get(self.architecture)
        checkpoint.write_checkpoint(Path(folder), converter.convert_to_hf(contents) if converter else contents)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: torch.dtype | Literal["int8"] | None = None,
        generation_config: GenerationConfig | None = None,
        on_unsupported_option: Callable[[str], None] | None = None,
        **config_overrides: Any,
    ) -> Self:
        """Loads a checkpoint of this architecture, on the CPU and in eval mode.

        Args:
            name_or_folder: A checkpoint directory, or `owner/name` on the Hugging Face Hub.
            dtype: The dtype of the weights. Defaults to the narrowest one that represents every saved weight exactly.
                "int8" quantizes the matrices of a model that reads subwords, for inference on a CPU.
            generation_config: Replaces the saved generation options.
            on_unsupported_option: Receives the name of each saved generation option that is invalid or unsupported,
                which is then dropped. By default such an option raises ValueError.
            **config_overrides: Config fields that replace the saved values, and the Hub options of
                `resolve_checkpoint_directory`.

        Raises:
            FileNotFoundError: The checkpoint or one of its files does not exist.
            ValueError: A file is corrupt or has another architecture, or the weights do not match the config.
        """
        if dtype not in (None, *FLOAT_DTYPES) and not is_int8(dtype):
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOAT_DTYPES))} or 'int8', not {dtype!r}.")
        directory = resolve_checkpoint_directory(name_or_folder, **hub.pop_hub_options(config_overrides))
        if (architecture := read_architecture(directory)) != cls.architecture:
            raise ValueError(f"{directory} holds a {architecture!r}, not a {cls.architecture!r}. Use load_model.")
        if checkpoint.is_own_config(saved_fields := checkpoint.read_config(directory)):
            cls._check_saved_fields(directory, saved_fields, config_overrides)
        contents, converter = checkpoint.open_checkpoint(directory), CONVERTERS.get(architecture)
        try:
            fields, options, weights = converter.convert_from_hf(contents) if converter else contents
            del contents  # `weights` must hold the only reference to each tensor of a pickle
            model = cls._build_empty(weights, fields, config_overrides)
        except WeightsError as error:
            weights_path = checkpoint_files.find_weights_file(directory)
            raise ValueError(f"{weights_path} does not match the config: {error}.") from error
        except ValueError as error:
            overridden = f" with {', '.join(config_overrides)} overridden" if config_overrides else ""
            raise ValueError(f"Cannot use {directory / CONFIG_FILE}{overridden}. {error}") from error
        if on_unsupported_option and not generation_config:
            options = model.select_supported_options(options, on_unsupported_option)
        try:
            model.generation_config = generation_config or model.resolve_generation_config(**options)
        except ValueError as error:
            raise ValueError(f"Cannot use {directory / GENERATION_CONFIG_FILE}. {error}") from error
        dtype = dtype or functools.reduce(torch.promote_types, {weight.dtype for weight in weights.values()})
        if isinstance(dtype, str) or is_int8(dtype):
            model._load_int8_weights(weights)
        else:
            model._load_weights(weights, dtype)
        return model.eval()

    def select_supported_options(
        self, options: dict[str, Any], on_unsupported_option: Callable[[str], None]
    ) -> dict[str, Any]:
        """Returns those generation options that this model accepts, and reports the name of each other one."""
        selected: dict[str, Any] = {}
        # An option may be valid only after one of these.
        for name in sorted(options, key=lambda name: not name.startswith(("do_sample", "num_beams", "max_"))):
            try:
                self.resolve_generation_config(**selected | {name: options[name]})
                selected[name] = options[name]
            except ValueError:
                on_unsupported_option(name)
        return selected

    @classmethod
    def _check_saved_fields(cls, directory: Path, saved_fields: dict[str, Any], overridden: Collection[str]) -> None:
        """A default in place of a lost field, such as a head count, would change the results with no other error."""
        converter = CONVERTERS.get(cls.architecture)
        for field in dataclasses.fields(cls.config_class):
            key = converter.get_hf_field_name(field.name) if converter else field.name
            if key is None or field.name in (*overridden, *cls.config_class.optional_fields):
                continue
            may_be_null = field.default is None or field.name.endswith("_token_id")
            if key not in saved_fields or (saved_fields[key] is None and not may_be_null):
                raise ValueError(f"Cannot use {directory / CONFIG_FILE}. The field {key} is missing.")

    @classmethod
    def _build_empty(cls, weights: dict[str, LazyWeight], fields: dict[str, Any], overrides: dict[str, Any]) -> Self:
        """Builds a model that matches `weights`. Its matrices are never written, so they occupy no memory yet."""
        with _LimitAllocations(count_elements(weights)):
            model = cls(cls.config_class.from_dict(fields | overrides))
        expected = model.state_dict()
        for name in set(model._list_added_weights(fields)) - weights.keys():
            del expected[name]
        cls._check_weights(weights, expected)
        return model

    def _load_weights(self, weights: dict[str, LazyWeight], dtype: torch.dtype) -> None:
        """Reads and converts one weight at a time, and removes it from `weights`."""
        tensors = self.state_dict(keep_vars=True)
        # The largest come first, so that their temporary copies exist while little else does.
        for name in sorted(weights, key=lambda name: -tensors[name].numel()):
            tensors[name].data = weights.pop(name).read(dtype)
        self.to(dtype=dtype)  # the tensors that the checkpoint does not hold

    def _load_int8_weights(self, weights: dict[str, LazyWeight]) -> None:
        """Quantizes one matrix at a time, and loads the other weights in float32."""
        matrices = {name: weights.pop(name) for name in self._list_int8_weights()}
        self._load_weights(weights, torch.float32)
        for name in sorted(matrices, key=lambda name: -matrices[name].shape.numel()):
            install_int8_weight(self, name, Int8Weight.quantize(matrices.pop(name).read_saved()))
        self.requires_grad_(False)

    def _list_int8_weights(self) -> list[str]:
        """Returns the matrices that `dtype="int8"` quantizes. Only `linear` or an embedding lookup may read them."""
        raise ValueError(
            f'dtype="int8" needs a Transformer that reads subwords, such as BART, not a {self.architecture} model.'
        )

    @classmethod
    def _check_weights(cls, weights: dict[str, LazyWeight], expected: dict[str, Tensor]) -> None:
        errors = {name: "is missing" for name in expected if name not in weights}
        for name, weight in weights.items():
            if name not in expected:
                errors[name] = "is not part of the model"
            elif weight.shape != expected[name].shape:
                errors[name] = f"has shape {list(weight.shape)}, not {list(expected[name].shape)}"
        if errors:
            converter = CONVERTERS.get(cls.architecture)
            saved_names = map(converter.get_hf_weight_name, errors) if converter else errors
            messages = [f"{name} {error}" for name, error in zip(saved_names, errors.values(), strict=True)]
            raise WeightsError(checkpoint_files.format_first_items(messages))

    def _list_added_weights(self, saved_config: dict[str, Any]) -> list[str]:
        """Returns the weights that config overrides add to a checkpoint. They keep their non-random initial values.

        Raises ValueError for an override that would discard trained weights.
        """
        return []


def resolve_checkpoint_directory(name_or_folder: str | os.PathLike[str], **hub_options: Any) -> Path:
    """Returns a local directory, or downloads `owner/name` from the Hub and returns its directory in the cache.

    Args:
        name_or_folder: Only a `str` can be a Hub name. If `owner` is a local directory, it is a mistyped path.
        **hub_options: `revision`, `token`, `subfolder`, `cache_dir`, `local_files_only` and `force_download`, as in
            transformers. Only `subfolder` applies to a local directory.

    Raises:
        FileNotFoundError: There is no such directory, or the download failed.
        NotADirectoryError: The path is a file.
        ValueError: The Hub model is not supported. Only its config.json was downloaded.
    """
    return hub.resolve_directory(name_or_folder, read_architecture, **hub_options)


def read_architecture(directory: Path) -> str:
    """Returns a checkpoint's architecture name. Raises ValueError for an unsupported format or `model_type`."""
    path, fields = directory / CONFIG_FILE, checkpoint.read_config(directory)
    architecture, version = fields.get("architecture"), fields.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this version reads up to {FORMAT_VERSION}. Upgrade summ_ops."
        )
    if model_type := fields.get("model_type"):
        if not isinstance(hf_class_names := fields.get("architectures") or [], list):
            raise ValueError(f"architectures in {path} must be a list, but is {hf_class_names!r}.")
        if (architecture := find_architecture(model_type, hf_class_names)) is None:
            supported = ", ".join(sorted({converter.model_type for converter in CONVERTERS.values()}))
            raise UnsupportedModelError(
                f"{path} holds a {model_type!r} model, but model_type must be one of: {supported}."
            )
    elif version != FORMAT_VERSION or not isinstance(architecture, str):
        raise ValueError(f"{path} is not a summ_ops config: it needs an architecture and a format_version.")
    return architecture


class SkipRandomInitialization(TorchFunctionMode):
    """Skips the random fills of weights that will be overwritten. The meta device would also import dynamo."""

    _FILLS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


class _LimitAllocations(SkipRandomInitialization):
    """Also raises once a model allocates far more elements than the checkpoint has, before memory runs out."""

    _MARGIN = 100_000  # a small mismatch reaches `_check_weights`, which names the weight

    def __init__(self, saved_count: int) -> None:
        super().__init__()
        self._saved_count, self._remaining_capacity = saved_count, 2 * saved_count + self._MARGIN

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros) and args:
            self._remaining_capacity -= math.prod(args if isinstance(args[0], int) else args[0])
            if self._remaining_capacity < 0:
                raise WeightsError(f"it has {self._saved_count:,} parameters, and the config's sizes need far more")
        return super().__torch_function__(func, types, args, kwargs)
