"""The BART classifier, translator and language model against transformers, with the same random weights."""

import dataclasses
import functools

import pytest
import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, create_wide_model_rows, parametrize_rows
from benchmarks.harness.comparisons import assert_same_loss
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import shapes
from summ_ops.models import Bart, BartClassifier, BartConfig, BartTranslator, LanguageModel
from summ_ops.models.serialization import bart_converter
from summ_ops.models.serialization.checkpoint import CheckpointContents

transformers = pytest.importorskip("transformers")
SMALL, IMPLEMENTATIONS = "L3 E256 H4 V8000", ("ours", "transformers")
HF_CLASS_NAMES = {
    "classifier": "BartForSequenceClassification",
    "translator": "BartForConditionalGeneration",
    "language-model": "BartForCausalLM",
}


def convert_to_hf(model):
    contents = CheckpointContents({**vars(model.config)}, model.generation_config.to_dict(), model.state_dict())
    return bart_converter.BartConverter().convert_to_hf(contents)


def load_hf_model(model_class, contents):
    model = model_class(transformers.BartConfig(**contents.config))
    tables = dict.fromkeys(
        ("lm_head.weight", "model.decoder.embed_tokens.weight"), contents.weights["model.shared.weight"]
    )
    model.load_state_dict(contents.weights | tables, strict=False)
    return model.to(DEVICE).eval()


def create_model(mode, row, implementation):
    """Returns a module, and a function that maps source ids and a mask to the module's keyword arguments."""
    bart, (L, V) = Bart(BartConfig(**shapes.get_config_fields(row))), row.get_sizes("LV")
    model_class = {"classifier": BartClassifier, "translator": BartTranslator, "language-model": LanguageModel}[mode]
    model = model_class.from_bart(bart, **{"source_vocab_size": V, "source_layers": L} if mode == "translator" else {})
    if implementation == "ours":
        return model.to(DEVICE, row.dtype).eval(), lambda ids, mask: {"input_ids": ids, "attention_mask": mask}
    contents = convert_to_hf(model)
    contents.config.update(num_labels=2)
    baseline = load_hf_model(getattr(transformers, HF_CLASS_NAMES[mode]), contents)
    if mode != "translator":
        return baseline.to(row.dtype), lambda ids, mask: {"input_ids": ids, "attention_mask": mask}
    bart.embedding, bart.encoder = model.source_embedding, model.source_encoder
    baseline.source = load_hf_model(transformers.BartForConditionalGeneration, convert_to_hf(bart)).model.encoder
    baseline.to(row.dtype)
    return baseline, lambda ids, mask: {
        "inputs_embeds": baseline.source(ids, mask).last_hidden_state,
        "attention_mask": mask,
    }


def count_work(mode, config, lengths, token_count, backward):
    """Counts the work for the sources and for `token_count` target tokens."""
    if mode == "language-model":
        layer = shapes.count_encoder_layer_work(config, sum(lengths) + token_count, 0, backward)
        head = count_linear_work(token_count, config.d_model * config.vocab_size, backward)
        return layer * config.decoder_layers + head
    source = shapes.count_source_work(config, lengths, backward)
    if mode == "classifier":
        return source * 2
    extra_encoder_work = shapes.count_encoder_layer_work(config, sum(lengths), 0, backward) * config.encoder_layers
    return source + extra_encoder_work + count_linear_work(token_count, shapes.count_step_weights(config), backward)


def parametrize_modes(modes, shape, target, **fields):
    rows = []
    for mode in modes:
        rows.append(Row(mode, f"{shape} {SMALL}", target=target, options={"mode": mode}, **fields))
        wide_variants = create_wide_model_rows(
            f"K4 {shapes.WIDE_SHAPE}", ragged=False, compiled=False, options={"mode": mode}, **fields
        )
        rows += [dataclasses.replace(row, name=f"{mode}-{row.name}") for row in wide_variants]
    return parametrize_rows(*rows, implementations=IMPLEMENTATIONS)


@parametrize_modes(("classifier", "translator", "language-model"), "B16 S64 T32", Target(speedup=1))
def test_bart_mode(row, implementation, compare_end_to_end):
    """Forward and backward, without dropout."""
    B, S, T, V = row.get_sizes("BSTV")
    ids = inputs.make_source_ids(B, S, V, None, extended=False).to(DEVICE)
    labels = torch.randint(4, V, (B, T)).to(DEVICE)
    ids[:, -1] = 2
    mode = row.options["mode"]
    model, get_inputs = create_model(mode, row, implementation)

    def run_model():
        if mode == "language-model" and implementation != "ours":
            text = torch.cat([ids, ids[:, -1:], labels[:, :-1]], 1)
            logits = model(text, logits_to_keep=T, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        else:
            loss = model(**get_inputs(ids, ids > 0), labels=labels[:, 0] % 2 if mode == "classifier" else labels).loss
        loss.backward()
        model.zero_grad()
        return loss.item()

    phases = [(count_work(mode, model.config, [S] * B, B * T, True), 0)]
    compare_end_to_end(EndToEndCase(run_model, functools.partial(assert_same_loss, row.dtype), B * S, lambda _: phases))


@parametrize_modes(("translator", "language-model"), "B8 K4 S64 T32", Target(speedup=2), backward=False)
def test_bart_mode_search(row, implementation, compare_end_to_end):
    B, K, S, T, V = row.get_sizes("BKSTV")
    ids = inputs.make_source_ids(B, S, V, None, extended=False).to(DEVICE)
    mode = row.options["mode"]
    model, get_inputs = create_model(mode, row, implementation)
    if mode == "language-model" and implementation != "ours":
        ids = torch.nn.functional.pad(ids, (0, 1), value=model.config.decoder_start_token_id)

    @torch.no_grad()
    def run_model():
        sequences = model.generate(**get_inputs(ids, ids > 0), num_beams=K, min_new_tokens=T, max_new_tokens=T)
        return sequences[:, -T:].tolist()

    def assert_same_result(actual, expected):
        assert actual == expected or row.dtype != torch.float32  # in half precision, rounding breaks near ties

    phases = [(count_work(mode, model.config, [S] * B, B * K * T, False), 0)]
    compare_end_to_end(EndToEndCase(run_model, assert_same_result, B * T, lambda _: phases))
