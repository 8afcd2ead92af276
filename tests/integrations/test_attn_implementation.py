"""`attn_implementation="summ_ops"` against transformers' `eager`, on tiny random models."""

import copy
import functools

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import summ_ops.integrations  # noqa: F401 (registers the implementation)
from tests.support.hf_factories import compute_gradients, make_hf_model, record_operators
from tests.support.language_model_configs import (
    ALL_FAMILIES,
    CAUSAL_CONFIGS,
    HYBRID,
    MODERNBERT,
    SIZES,
    parametrize_families,
)
from tests.support.transformer_factories import make_seq2seq_batch

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}  # float32, because eager's softmax is float32 in any model


def make_model_pair(auto_class, config):
    """Returns our model and the eager one, with the same weights."""
    torch.manual_seed(0)
    model, eager = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).eval() for name in ("summ_ops", "eager")
    )
    model.load_state_dict(eager.state_dict())
    return model, eager


@functools.cache
def get_models(family):
    if family == "modernbert":
        return make_model_pair(transformers.AutoModelForMaskedLM, transformers.ModernBertConfig(**MODERNBERT))
    config = transformers.AutoConfig.for_model(family, **CAUSAL_CONFIGS[family])
    return make_model_pair(transformers.AutoModelForCausalLM, config)


def make_batch(padding_side, lengths=(11, 8)):
    input_ids = torch.randint(3, 40, (len(lengths), max(lengths)))
    if padding_side is None:
        return {"input_ids": input_ids}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if padding_side == "left" else mask
    return {"input_ids": input_ids * mask, "attention_mask": mask}


def assert_same_logits_and_gradients(model, logits, eager, expected):
    assert_close(logits, expected, **TOLERANCE)
    assert_close(
        compute_gradients(model, logits.sin().mean()), compute_gradients(eager, expected.sin().mean()), **TOLERANCE
    )


@parametrize_families(ALL_FAMILIES, ALL_FAMILIES)
@pytest.mark.parametrize("padding_side", [pytest.param(None, marks=pytest.mark.thorough), "left", "right"])
def test_padded_batch_equals_eager(family, padding_side):
    (model, eager), inputs = get_models(family), make_batch(padding_side)
    valid = inputs["input_ids"] != 0
    with record_operators() as operator_names:
        logits = model(**inputs).logits[valid]
    assert operator_names == ["attention"] * 2
    assert_same_logits_and_gradients(model, logits, eager, eager(**inputs).logits[valid])


@parametrize_families(ALL_FAMILIES, ["gpt_oss", "modernbert"])
@pytest.mark.parametrize("packing", ["position_ids", "position_ids with a cache", "cu_seq_lens"])
def test_packed_batch_equals_eager_on_each_sequence(family, packing):
    (model, eager), lengths = get_models(family), [7, 1, 3, 2, 9]
    input_ids = torch.randint(3, 40, (1, 22) if packing == "cu_seq_lens" else (2, 11))
    inputs = {"position_ids": torch.cat([torch.arange(length) for length in lengths]).view_as(input_ids)}
    if packing == "cu_seq_lens":
        boundaries = torch.tensor([0, *lengths]).cumsum(0).int()
        inputs |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries.clone()}
    elif family == "modernbert":
        lengths = [11, 11]  # this model shows position_ids to neither its mask nor its attention, so they pack nothing
    else:
        inputs["use_cache"] = packing != "position_ids"
    parts = zip(
        input_ids.view(1, -1).split(lengths, 1), inputs["position_ids"].view(1, -1).split(lengths, 1), strict=True
    )
    expected = torch.cat([eager(ids, position_ids=positions).logits[0] for ids, positions in parts])
    assert_same_logits_and_gradients(model, model(input_ids, **inputs).logits.flatten(0, 1), eager, expected)


@parametrize_families(CAUSAL_CONFIGS, ["mistral", "gpt_oss"])
@pytest.mark.parametrize(
    ("padding_side", "lengths", "options"),
    [
        ("left", (7, 2), {"num_beams": 2}),
        ("right", (7, 4), {}),
        ("left", (3, 2), {"cache_implementation": "static"}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                (None, (3,), {"cache_implementation": "static"}),
                (None, (8,), {"prompt_lookup_num_tokens": 2}),
                ("left", (7, 2), {"use_cache": False}),
                ("left", (7, 2), {"cache_implementation": "static", "num_beams": 2}),
                ("left", (9, 7), {"cache_implementation": "static", "prefill_chunk_size": 2}),
                ("left", (9, 7), {"prefill_chunk_size": 4}),
            ]
        ),
    ],
)
def test_generate_equals_eager(family, padding_side, lengths, options):
    inputs = make_batch(padding_side, lengths) | options | {"max_new_tokens": 4, "disable_compile": True}
    actual, expected = (
        model.generate(**inputs, return_dict_in_generate=True, output_logits=True) for model in get_models(family)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, **TOLERANCE)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "modernbert"])
def test_each_backend_equals_eager(family, backend, device):
    model, eager = (copy.deepcopy(model).to(device) for model in get_models(family))
    inputs = {name: tensor.to(device) for name, tensor in make_batch("right", (40, 8)).items()}
    valid = inputs["attention_mask"].bool()
    assert_same_logits_and_gradients(model, model(**inputs).logits[valid], eager, eager(**inputs).logits[valid])


def test_encoder_decoder_equals_eager():
    model, eager, inputs = make_hf_model("bart"), make_hf_model("bart"), make_seq2seq_batch((3, 2))
    model.set_attn_implementation("summ_ops")
    with record_operators() as operator_names:
        assert_close(model(**inputs).logits, eager(**inputs).logits)
    assert len(operator_names) == model.config.encoder_layers + 2 * model.config.decoder_layers


def test_capped_cross_attention_takes_more_queries_than_keys():
    stack = CAUSAL_CONFIGS["gemma2"]
    config = transformers.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=stack["vocab_size"])
    model, eager = make_model_pair(transformers.AutoModelForSeq2SeqLM, config)
    inputs = make_batch("right", (4, 2)) | {"decoder_input_ids": torch.randint(3, 40, (2, 7))}
    assert_same_logits_and_gradients(model, model(**inputs).logits, eager, eager(**inputs).logits)


def test_gradient_checkpointing_keeps_the_gradients():
    (model, eager), inputs = copy.deepcopy(get_models("mistral")), make_batch("right")
    model.train().gradient_checkpointing_enable()
    assert_same_logits_and_gradients(model, model(**inputs).logits, eager, eager(**inputs).logits)


@pytest.mark.parametrize("family", ["mistral", "modernbert"])
@torch.no_grad()
def test_no_tensor_is_quadratic_in_the_length(family):
    sizes = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, inputs = get_models(family)[0], make_batch("left", (300, 200))
    with SizeRecorder():
        model(**inputs)
    assert max(sizes) < 300 * 300


@pytest.mark.thorough
@pytest.mark.parametrize("packed", [False, True])
def test_compiled_model_equals_eager(packed):
    model, eager = get_models("gemma2")
    inputs = make_batch(None) | {"position_ids": torch.arange(11)[None] % 7} if packed else make_batch("right")
    # torch 2.11 cannot trace the closures of the mask functions, so it creates the masks outside the graph.
    compiled = torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.16")
    assert_close(compiled(**inputs, use_cache=False).logits, eager(**inputs, use_cache=False).logits, **TOLERANCE)


@pytest.mark.thorough
def test_compiled_decoding_from_a_static_cache_equals_eager():
    (model, eager), graphs = copy.deepcopy(get_models("llama")), []
    model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    inputs = make_batch("left", (4, 2)) | {"cache_implementation": "static", "max_new_tokens": 6}
    assert torch.equal(model.generate(**inputs), eager.generate(**inputs))
    assert len(graphs) == 2  # the prefill, and every decoding step


def test_unsupported_arguments_are_rejected_by_name():
    model, input_ids = get_models("mistral")[0], make_batch(None, (6,))["input_ids"]
    boundaries = {"cu_seq_lens_q": torch.tensor([0, 2, 6]), "cu_seq_lens_k": torch.tensor([0, 3, 6])}
    for options, message in [
        ({"attention_mask": torch.zeros(1, 1, 6, 6)}, "a 4D attention_mask"),
        ({"output_attentions": True}, "output_attentions=True"),
        (boundaries, "cu_seq_lens_k"),
    ]:
        with pytest.raises(ValueError, match=f"does not support .*{message}"):
            model(input_ids, **options)


@pytest.mark.parametrize(("family", "error_type"), [("bloom", ValueError), ("mpt", AttributeError)])
def test_a_model_outside_the_attention_registry_is_rejected(family, error_type):
    config = transformers.AutoConfig.for_model(family, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="summ_ops")
    with pytest.raises(error_type, match="does not support a model that applies the mask itself"):
        model(**make_batch("left"))


def test_unsupported_mask_functions_are_rejected_by_name():
    def is_first_key(batch_index, head_index, query_index, key_index):
        return key_index == 0

    config = copy.deepcopy(get_models("llama")[0].config)
    config.attention_chunk_size = 2
    arguments = config, torch.zeros(1, 6, 16), None, None
    for name in "and_mask_function", "or_mask_function":
        with pytest.raises(ValueError, match=f"does not support the {name} .*is_first_key"):
            masking_utils.create_causal_mask(*arguments, **{name: is_first_key})
    with pytest.raises(ValueError, match="does not support chunked attention"):
        masking_utils.create_chunked_causal_mask(*arguments)


def test_multimodal_gemma3_runs_on_text_and_rejects_image_blocks():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=HYBRID, vision_config=vision | {"image_size": 4, "patch_size": 2}, mm_tokens_per_image=4
    )
    (model, eager), inputs = make_model_pair(transformers.AutoModelForImageTextToText, config), make_batch("right")
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_close(model(**inputs).logits, eager(**inputs).logits, **TOLERANCE)
    inputs["token_type_ids"][:, 2:6] = 1
    with pytest.raises(ValueError, match="does not support bidirectional blocks of image tokens"):
        model(**inputs)
