"""Tiny random transformers models of the families that `load_model` converts."""

import string

import torch

from tests.support.transformer_factories import BART_FIELDS, VOCAB_SIZE, randomize_weights

_LED_FIELDS = {name: value for name, value in BART_FIELDS.items() if name != "max_position_embeddings"} | {
    "max_encoder_position_embeddings": 96,
    "max_decoder_position_embeddings": 48,
}
_T5_FIELDS = {
    **{"vocab_size": VOCAB_SIZE, "d_model": 16, "d_kv": 5, "d_ff": 24, "num_heads": 3, "dropout_rate": 0.0},
    **{"num_layers": 3, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
}
# Maps a name to the prefix of transformers' classes, and to their config fields.
FAMILIES = {
    "mbart": ("MBart", BART_FIELDS | {"scale_embedding": True}),
    "pegasus": ("Pegasus", BART_FIELDS | {"scale_embedding": True, "activation_function": "relu"}),
    "led": ("LED", _LED_FIELDS | {"attention_window": [4, 8, 4]}),
    "t5": ("T5", _T5_FIELDS),
    "flan-t5": ("T5", _T5_FIELDS | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("MT5", _T5_FIELDS),
}


def make_hf_model(name, **fields):
    import transformers

    prefix, defaults = FAMILIES[name]
    config = getattr(transformers, f"{prefix}Config")(**defaults | fields)
    model = getattr(transformers, f"{prefix}ForConditionalGeneration")(config)
    if name in ("flan-t5", "mt5"):  # transformers builds a tied head, and unties one that a checkpoint holds
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return randomize_weights(model)


def make_hf_tokenizer(class_name, **options):
    """Returns transformers' tokenizer over a Unigram vocabulary of characters and a few words."""
    import transformers

    is_mbart = class_name.startswith("MBart")
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"] if is_mbart else ["<pad>", "</s>", "<unk>"]
    pieces = ["▁", "▁the", "▁sum", "▁cat", *string.ascii_lowercase, *".:"]
    vocabulary = [(token, 0.0) for token in special_tokens] + [(piece, -2.0) for piece in pieces]
    vocabulary += [(code, 0.0) for code in ("en_XX", "fr_XX", "de_DE") if is_mbart]
    options |= {"T5Tokenizer": {"extra_ids": 0}, "PegasusTokenizer": {"offset": 2}}.get(class_name, {})
    return getattr(transformers, class_name)(vocab=vocabulary, **options)
