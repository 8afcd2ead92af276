"""Builds a `tokenizers` pipeline from a checkpoint's files, with the token ids that transformers gives."""

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from summ_ops.io import checkpoint_files
from summ_ops.io.checkpoint_files import (
    ADDED_TOKENS_FILE,
    BPE_FILES,
    SENTENCEPIECE_FILES,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    read_optional_json,
)

_BOS, _EOS = "<s>", "</s>"
BART_SPECIAL_TOKENS = (_BOS, "<pad>", _EOS, "<unk>", "<mask>")
_BERT_SPECIAL_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_CONTROL_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
MIN_VOCAB_SIZE = len(BART_SPECIAL_TOKENS) + 256
_MAX_UNMERGED_TOKENS = 200  # tokens that no merge produces, such as those that pad a vocabulary


class SavedTokenizer(NamedTuple):
    pipeline: Tokenizer
    hf_config: dict[str, Any]  # tokenizer_config.json, with the special tokens of special_tokens_map.json
    side_files: dict[str, bytes]  # by name, the files that are saved again unchanged


def read_tokenizer(directory: Path, name: str) -> SavedTokenizer:
    """Reads the file `name`. For tokenizer.json, also reads its side files, or an older vocabulary in its place.

    Raises:
        FileNotFoundError: `directory` has no tokenizer.
        ModuleNotFoundError: It has only a SentencePiece model, and the packages that convert one are missing.
        ValueError: A file is corrupt.
    """
    is_default = name == TOKENIZER_FILE
    hf_config = _read_hf_config(directory) if is_default else {}
    vocabulary_file = _find_vocabulary_file(directory, name, hf_config)
    added_ids = read_optional_json(directory / ADDED_TOKENS_FILE) if is_default else {}
    try:
        if vocabulary_file in SENTENCEPIECE_FILES:
            pipeline = _convert_sentencepiece_model(directory)
        elif vocabulary_file in BPE_FILES:
            pipeline = _read_bpe_pipeline(directory)
        elif vocabulary_file == WORDPIECE_FILE:
            hf_config = {"tokenizer_class": "BertTokenizer"} | hf_config
            pipeline = _read_wordpiece_pipeline(directory / WORDPIECE_FILE, hf_config)
        else:
            pipeline = Tokenizer.from_file(str(directory / name))
        _apply_hf_config(pipeline, hf_config)
        _add_saved_tokens(pipeline, hf_config, added_ids)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"{directory}: the tokenizer is corrupt: {error}") from error
    side_names = (ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE, *checkpoint_files.VOCABULARY_FILES) if is_default else ()
    side_files = {file: (directory / file).read_bytes() for file in side_names if (directory / file).is_file()}
    return SavedTokenizer(pipeline, hf_config, side_files)


def build_byte_level_pipeline(model: models.Model) -> Tokenizer:
    pipeline = Tokenizer(model)
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def add_bart_special_tokens(pipeline: Tokenizer) -> Tokenizer:
    pipeline.add_special_tokens([token for token in BART_SPECIAL_TOKENS if pipeline.token_to_id(token) is not None])
    ids = pipeline.get_vocab()
    pipeline.post_processor = processors.RobertaProcessing((_EOS, ids[_EOS]), (_BOS, ids[_BOS]), add_prefix_space=False)
    return pipeline


def get_token_text(token: Any) -> str:
    """A config gives a token as its text, or as the fields of an `AddedToken`."""
    return token["content"] if isinstance(token, dict) else token


def get_control_tokens(hf_config: dict[str, Any]) -> set[str]:
    """Returns the tokens that frame, pad or mask a text. Their spelling in a text is ordinary characters."""
    named_tokens = (get_token_text(hf_config[key]) for key in _CONTROL_KEYS if hf_config.get(key))
    return {*BART_SPECIAL_TOKENS, *_BERT_SPECIAL_TOKENS.values(), *named_tokens}


def is_bart_class(pipeline: Tokenizer, hf_config: dict[str, Any]) -> bool:
    """Whether transformers builds the pipeline as BART's, from `hf_config` and not from tokenizer.json."""
    class_name = str(hf_config.get("tokenizer_class") or "Bart")
    is_byte_level = isinstance(pipeline.pre_tokenizer, pre_tokenizers.ByteLevel)
    return is_byte_level and class_name.startswith(("Bart", "LED", "Longformer", "Roberta"))


def _read_hf_config(directory: Path) -> dict[str, Any]:
    hf_config = read_optional_json(directory / checkpoint_files.TOKENIZER_CONFIG_FILE)
    if "added_tokens_decoder" not in hf_config:  # which supersedes this file
        hf_config |= read_optional_json(directory / SPECIAL_TOKENS_FILE)
    if not hf_config.get("tokenizer_class"):
        hf_config.pop("tokenizer_class", None)
        if class_name := read_optional_json(directory / checkpoint_files.CONFIG_FILE).get("tokenizer_class"):
            hf_config["tokenizer_class"] = class_name
    return hf_config


def _is_bert_class(hf_config: dict[str, Any]) -> bool:
    return hf_config.get("tokenizer_class") in ("BertTokenizer", "BertTokenizerFast")


def _find_vocabulary_file(directory: Path, name: str, hf_config: dict[str, Any]) -> str:
    layouts: list[tuple[str, ...]] = [(name,)]
    if name == TOKENIZER_FILE:
        layouts += [(WORDPIECE_FILE,)] if _is_bert_class(hf_config) else []
        layouts += [BPE_FILES, *zip(SENTENCEPIECE_FILES), (WORDPIECE_FILE,)]
    for layout in layouts:
        if all((directory / file).is_file() for file in layout):
            return layout[0]
    raise FileNotFoundError(f"{directory} has no {name}; save the model's tokenizer there too")


def _read_bpe_pipeline(directory: Path) -> Tokenizer:
    vocabulary, merges = models.BPE.read_file(*(str(directory / file) for file in BPE_FILES))
    if len(vocabulary) - len(merges) > MIN_VOCAB_SIZE + _MAX_UNMERGED_TOKENS:
        raise ValueError(f"merges.txt has only {len(merges):,} merges for {len(vocabulary):,} tokens")
    return add_bart_special_tokens(build_byte_level_pipeline(models.BPE(vocabulary, merges)))


def _read_wordpiece_pipeline(path: Path, hf_config: dict[str, Any]) -> Tokenizer:
    tokens = {key: get_token_text(hf_config.get(key) or token) for key, token in _BERT_SPECIAL_TOKENS.items()}
    vocabulary = models.WordPiece.read_file(str(path))
    pipeline = Tokenizer(models.WordPiece(vocabulary, unk_token=tokens["unk_token"]))
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    pipeline.add_special_tokens([token for token in tokens.values() if token in vocabulary])
    separator, first = ((tokens[key], vocabulary[tokens[key]]) for key in ("sep_token", "cls_token"))
    pipeline.post_processor = processors.BertProcessing(separator, first)
    return pipeline


def _convert_sentencepiece_model(directory: Path) -> Tokenizer:
    """Each family renumbers the model's pieces in its own way, which transformers' tokenizer classes implement."""
    try:
        for module in "sentencepiece", "google.protobuf", "transformers":
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{directory} has a SentencePiece model and no {TOKENIZER_FILE}; to convert it, run: "
            "pip install transformers sentencepiece protobuf",
            name=error.name,
        ) from error
    from transformers import AutoTokenizer  # an optional dependency

    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False).backend_tokenizer


def _apply_hf_config(pipeline: Tokenizer, hf_config: dict[str, Any]) -> None:
    """Applies the options that take precedence over tokenizer.json in transformers."""
    if _is_bert_class(hf_config):
        pipeline.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=hf_config.get("tokenize_chinese_chars", True),
            strip_accents=hf_config.get("strip_accents"),
            lowercase=hf_config.get("do_lower_case", True),
        )
    elif is_bart_class(pipeline, hf_config) and (add_prefix_space := hf_config.get("add_prefix_space")) is not None:
        pipeline.pre_tokenizer.add_prefix_space = add_prefix_space
        if isinstance(pipeline.post_processor, processors.RobertaProcessing):  # it adjusts the character ranges
            pipeline.post_processor.add_prefix_space = add_prefix_space


def _add_saved_tokens(pipeline: Tokenizer, hf_config: dict[str, Any], added_ids: dict[str, int]) -> None:
    """Adds the numbered tokens in the order of their ids, and then the special tokens that are only named."""
    extra_tokens = hf_config.get("extra_special_tokens") or hf_config.get("additional_special_tokens") or []
    named_tokens = [
        token for key, token in hf_config.items() if key.endswith("_token") and isinstance(token, str | dict)
    ]
    named_tokens += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
    special_tokens = {get_token_text(token): token for token in named_tokens}

    if "added_tokens_decoder" in hf_config:
        numbered = {int(index): token for index, token in hf_config["added_tokens_decoder"].items()}
    else:
        saved_texts = _get_added_texts(pipeline)
        numbered = {index: text for text, index in added_ids.items() if text not in saved_texts}
    tokens = [numbered[index] for index in sorted(numbered)]
    pipeline.add_tokens([_make_added_token(token, get_token_text(token) in special_tokens) for token in tokens])

    # The model has no embedding for a control token outside its vocabulary, and no text encodes to one.
    absent_controls = {text for text in get_control_tokens(hf_config) if pipeline.token_to_id(text) is None}
    skipped_texts = _get_added_texts(pipeline) | absent_controls
    pipeline.add_tokens([_make_added_token(x, True) for text, x in special_tokens.items() if text not in skipped_texts])


def _get_added_texts(pipeline: Tokenizer) -> set[str]:
    return {token.content for token in pipeline.get_added_tokens_decoder().values()}


def _make_added_token(token: str | dict[str, Any], is_special: bool) -> AddedToken:
    flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
    is_special = is_special or flags.get("special", False)
    return AddedToken(get_token_text(token), **{"normalized": not is_special} | flags | {"special": is_special})
