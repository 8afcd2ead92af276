"""Loads a checkpoint with transformers. No code from the checkpoint's repository is ever run."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from summ_ops.io import atomic, checkpoint_files
from summ_ops.io.checkpoint_files import CONFIG_FILE, PATCHES_FILE, TOKENIZER_FILE
from summ_ops.ops.arguments import FLOAT_DTYPES


def is_patched_adapter(directory: Path) -> bool:
    return (directory / PATCHES_FILE).is_file() and not (directory / CONFIG_FILE).exists()


def require_transformers(reason: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        message = f"{reason}; running this model needs the transformers extra, or: pip install transformers"
        raise ModuleNotFoundError(message, name="transformers")


def find_auto_class(directory: Path) -> Any:
    """Returns the class that loads a checkpoint, from config.json alone. Raises `ValueError` if there is none."""
    import transformers
    from transformers.models.auto import modeling_auto

    import summ_ops.integrations  # noqa: F401 (registers the patched model types)

    path = directory / CONFIG_FILE
    fields = checkpoint_files.read_json(path)
    model_type, class_names = str(fields.get("model_type")), fields.get("architectures") or []
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = "needs code from its repository, which is never run" if "auto_map" in fields else "is unknown to it"
        raise ValueError(f"{path}: transformers {transformers.__version__} cannot load {model_type!r}, which {remedy}")
    # An encoder such as BERT also has a causal class, whose head its checkpoints have not trained.
    causal_name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if causal_name in class_names:
        return transformers.AutoModelForCausalLM
    if transformers.CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if causal_name and (not class_names or str(class_names[0]).endswith(("CausalLM", "ConditionalGeneration"))):
        return transformers.AutoModelForCausalLM
    raise ValueError(f"{path} holds a {model_type!r} model, which does not generate text from text")


def load_transformers_checkpoint(
    directory: Path,
    device: torch.device,
    *,
    dtype: torch.dtype | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    **other_options: Any,
) -> tuple[Any, Any]:
    """Returns the model and the tokenizer.

    Args:
        device: Selects the default `dtype`. It is float32 on a CPU, and elsewhere the checkpoint's.

    Raises:
        FileNotFoundError: The tokenizer is missing.
        ValueError: The checkpoint is corrupt or cannot generate text, or an option does not apply.
    """
    if dtype not in (None, *FLOAT_DTYPES):
        other_options[f"dtype {dtype}"] = dtype
    for name in other_options:
        model_type = checkpoint_files.read_optional_json(directory / CONFIG_FILE).get("model_type", "patched")
        raise ValueError(f"{name} does not apply to this {model_type} model, which runs through transformers")
    atomic.check_save_completed(directory)
    options = {"dtype": dtype or (torch.float32 if device.type == "cpu" else "auto"), "trust_remote_code": False}
    auto_class = None if is_patched_adapter(directory) else find_auto_class(directory)
    with _convert_loading_errors(directory), _hide_progress_bars():
        model = _load_model(directory, auto_class, options) if auto_class else _load_adapter(directory, options)
        has_own_tokenizer = auto_class or (directory / checkpoint_files.TOKENIZER_CONFIG_FILE).exists()
        tokenizer = _load_tokenizer(directory if has_own_tokenizer else model.name_or_path)
    if len(tokenizer.encode("a")) and max(tokenizer.encode("a")) >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"{directory}: the tokenizer has ids that the model lacks, so they do not belong together")
    _apply_language_codes(model, tokenizer, src_lang, tgt_lang)
    return model, tokenizer


def _load_model(directory: Path, auto_class: Any, options: dict[str, Any]) -> Any:
    from summ_ops import integrations

    checkpoint_files.read_optional_json(directory / checkpoint_files.GENERATION_CONFIG_FILE)  # else silently ignored
    if str(checkpoint_files.read_json(directory / CONFIG_FILE)["model_type"]).startswith("summ_ops_"):
        return integrations.from_pretrained(directory, **options)
    model, report = auto_class.from_pretrained(directory, output_loading_info=True, **options)
    if missing_names := sorted(report["missing_keys"]):  # transformers has given them random values
        raise ValueError(f"its weights lack {checkpoint_files.format_first_items(missing_names)}")
    return model


def _load_adapter(directory: Path, options: dict[str, Any]) -> Any:
    from summ_ops import integrations

    return integrations.from_pretrained(directory, **options).merge_and_unload()


def _load_tokenizer(name_or_directory: str | Path) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_directory, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that has only special tokens.
    directory, file_names = Path(name_or_directory), tokenizer.vocab_files_names.values()
    if file_names and directory.is_dir() and not any((directory / x).exists() for x in (TOKENIZER_FILE, *file_names)):
        raise FileNotFoundError(f"{directory} has no {TOKENIZER_FILE}; save the model's tokenizer there too")
    return tokenizer


def _apply_language_codes(model: Any, tokenizer: Any, src_lang: str | None, tgt_lang: str | None) -> None:
    def get_code_id(name: str, code: str) -> int:
        code_id = getattr(tokenizer, "lang_code_to_id", {}).get(code, tokenizer.get_added_vocab().get(code))
        if code_id is None or not hasattr(tokenizer, "src_lang"):
            raise ValueError(f"{name} must be a language code of the tokenizer, not {code!r}")
        return code_id

    if src_lang:
        get_code_id("src_lang", src_lang)
        tokenizer.src_lang = src_lang
    if tgt_lang:
        # A model whose texts end with their code starts its decoder with the code, and any other generates it first.
        is_code_first = tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        name = "forced_bos_token_id" if is_code_first else "decoder_start_token_id"
        setattr(model.generation_config, name, get_code_id("tgt_lang", tgt_lang))


@contextlib.contextmanager
def _convert_loading_errors(directory: Path) -> Iterator[None]:
    """transformers raises nearly any type for a corrupt file, often with a message of several lines."""
    try:
        yield
    except (FileNotFoundError, MemoryError, PermissionError):
        raise
    except Exception as error:
        error_class = ModuleNotFoundError if isinstance(error, ImportError) else ValueError
        raise error_class(f"transformers cannot load {directory}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _hide_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
