"""mBART's language codes, which mark the language of each source and target, and select that of the output."""

import dataclasses
import re

from summ_ops.models import MBart
from summ_ops.recipes.subwords import SubwordTokenizer

_DEFAULT_CODE = "en_XX"  # transformers' default, which every vocabulary with language codes has
_CODE = re.compile(r"[a-z]+_[A-Z]+")


def apply_language_codes(model: MBart, tokenizer: SubwordTokenizer) -> None:
    """Makes `tokenizer` add the source and target codes, and `model` generate the target's language.

    mBART-50 encodes a text as `code text </s>`, and its first generated token is the code. mBART encodes it as
    `text </s> code`, and starts the decoder with the code.

    Raises:
        ValueError: `src_lang` or `tgt_lang` is not in the vocabulary.
    """
    config, hf_config, backend = model.config, tokenizer.hf_config, tokenizer.backend_tokenizer
    if not (config.src_lang or config.tgt_lang) and backend.token_to_id(_DEFAULT_CODE) is None:
        return  # a monolingual model with mBART's architecture
    class_name = str(hf_config.get("tokenizer_class"))
    is_code_first = "50" in class_name if class_name.startswith("MBart") else len(tokenizer.suffix_ids) == 1
    saved_id = model.generation_config.forced_bos_token_id if is_code_first else config.decoder_start_token_id
    saved_code = backend.id_to_token(saved_id) if saved_id is not None else None
    if not _CODE.fullmatch(saved_code or ""):  # it may be a token such as <s>
        saved_code = None

    source_code = config.src_lang or hf_config.get("src_lang") or _DEFAULT_CODE
    target_code = config.tgt_lang or saved_code or hf_config.get("tgt_lang") or config.src_lang
    source_id = _get_code_id(tokenizer, "src_lang", source_code)
    target_id = _get_code_id(tokenizer, "tgt_lang", target_code or source_code)

    def get_special_ids(code_id: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return ((code_id,), (tokenizer.eos_id,)) if is_code_first else ((), (tokenizer.eos_id, code_id))

    tokenizer.set_special_ids(get_special_ids(source_id), get_special_ids(target_id))
    class_name = "MBart50Tokenizer" if is_code_first else "MBartTokenizer"
    tokenizer.hf_config = (
        {"tokenizer_class": class_name} | hf_config | {"src_lang": source_code, "tgt_lang": target_code}
    )
    if not is_code_first:
        model.config = dataclasses.replace(config, decoder_start_token_id=target_id)
        model.generation_config = model.generation_config.replace(decoder_start_token_id=None)
    elif target_code:  # otherwise the language is unknown, and a fine-tuned model generates the code that it learned
        model.generation_config = model.generation_config.replace(forced_bos_token_id=target_id)


def _get_code_id(tokenizer: SubwordTokenizer, name: str, code: object) -> int:
    if not isinstance(code, str) or (code_id := tokenizer.backend_tokenizer.token_to_id(code)) is None:
        raise ValueError(f"{name} must be a language code of the tokenizer, such as {_DEFAULT_CODE}, not {code!r}")
    return code_id
