"""Writes a tiny checkpoint of each architecture that has none in today's format: `python -m tests.checkpoints.make`.

Existing checkpoints represent what users have saved, so they are never rewritten.
"""

import json
from pathlib import Path

import torch

from summ_ops.models import ARCHITECTURES, BartTranslator
from summ_ops.models.serialization.checkpoint import FORMAT_VERSION
from summ_ops.recipes import Predictor, checkpoint
from summ_ops.recipes.geometry.problems import PointsTokenizer
from summ_ops.recipes.subwords import MIN_VOCAB_SIZE, SubwordTokenizer, TranslationTokenizer
from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer
from tests.support.model_factories import TOKEN_ID_FIELDS
from tests.support.transformer_factories import randomize_weights

ROOT = Path(__file__).parent
SIZES = {
    **dict.fromkeys(("embedding_size", "hidden_size", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "decoder_layers", "source_layers"), 1),
    **dict.fromkeys(("max_position_embeddings", "max_source_positions"), 48),
    **{"encoder_layers": 2, "top_down_layers": 1, "segment_layers": 1, "kernel_size": 4, "stride": 3, "radius": 2},
    **{"d_kv": 3, "attention_window": 4},
    **{"source_vocab_size": MIN_VOCAB_SIZE, "classes": ["a", "b", "c"], "coverage": True, "pooling": "adaptive"},
}


def predict_sample(directory):
    predictor = Predictor.from_pretrained(directory, device="cpu", dtype=torch.float64)
    source = "0.1 0.2 0.9 0.3 0.5 0.8 0.4 0.4" if predictor.model.reads == "points" else "Zork wins the race."
    (summary,) = predictor.summarize({"source": source, "knowledge": "Quux", "question": "Who?"})
    return {"text": summary.text, "score": summary.score}


def write_checkpoint(model_class, directory):
    tokenizer = {
        "words": CopyTokenizer(["the", "wins", "race", "."]),
        "subwords": SubwordTokenizer.learn([], MIN_VOCAB_SIZE),
        "points": PointsTokenizer(),
    }[model_class.reads]
    sizes = SIZES | {"vocab_size": MIN_VOCAB_SIZE if model_class.reads == "subwords" else len(tokenizer)}
    sizes |= TOKEN_ID_FIELDS if model_class.architecture in ("pegasus", "t5", "mt5") else {}
    fields = model_class.config_class.__dataclass_fields__
    model = randomize_weights(
        model_class(model_class.config_class(**{name: size for name, size in sizes.items() if name in fields})), 0.8
    )
    if model_class.reads != "points":
        model.generation_config = model.generation_config.replace(min_new_tokens=3, max_new_tokens=6, num_beams=2)
    checkpoint.save_checkpoint(
        directory, model, TranslationTokenizer(tokenizer, tokenizer) if model_class is BartTranslator else tokenizer
    )
    (directory / "expected.json").write_text(json.dumps(predict_sample(directory)) + "\n")


if __name__ == "__main__":
    for name, model_class in ARCHITECTURES.items():
        if not (directory := ROOT / f"format-{FORMAT_VERSION}" / name).exists():
            write_checkpoint(model_class, directory)
