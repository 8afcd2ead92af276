"""CUDA graphs that are kept across `generate` calls are reused when they are valid, and only then."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import clear_graph_cache, cuda_graph, graph_cache
from summ_ops.models import load_model
from tests.support.family_factories import make_hf_model
from tests.support.graph_replay import GraphReplay
from tests.support.transformer_factories import make_sources, make_tiny_bart

OPTIONS = {"num_beams": 2, "min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}


@pytest.fixture
def graphs(monkeypatch):
    yield GraphReplay(monkeypatch)
    clear_graph_cache()


@pytest.fixture
def model(device):
    return make_tiny_bart(device).float()


def check_generate(graphs, model, lengths=(5, 9), **options):
    """Asserts that the search equals an eager one, and returns the number of graphs that it captured."""
    input_ids = make_sources(lengths, model.embedding.weight.device)

    def generate():
        torch.manual_seed(1)
        return model.generate(input_ids, **OPTIONS | options)

    actual, capture_count = graphs.count_captures(generate)
    assert_close(actual, graphs.run_eagerly(generate))
    return capture_count


def test_other_sources_and_option_values_reuse_the_graphs(graphs, model):
    options = {"do_sample": True, "encoder_no_repeat_ngram_size": 2, "sequence_bias": {(5,): 2.0}}
    assert check_generate(graphs, model, **options) == 2  # a step, and the last step
    options |= {"min_new_tokens": 1, "length_penalty": 2.0, "sequence_bias": {(7,): 3.0}}
    assert check_generate(graphs, model, (12, 3), **options) == 0


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}, {"num_beams": 3}], ids=str
)
def test_other_options_get_their_own_graphs(graphs, model, options):
    check_generate(graphs, model)
    assert check_generate(graphs, model, **options) == 2
    assert check_generate(graphs, model) == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flan-t5", pytest.param("pegasus", marks=pytest.mark.thorough)])
def test_another_family_reuses_its_graphs(graphs, device, tmp_path, family):
    make_hf_model(family).save_pretrained(tmp_path)
    model = load_model(tmp_path).float().to(device)
    assert check_generate(graphs, model) == 2
    assert check_generate(graphs, model, (12, 3)) == 0


def update_in_place(model):
    model.embedding.weight.data.neg_()


def replace_data(model):
    model.embedding.weight.data = -model.embedding.weight.data


def replace_buffer(model):
    model.logits_bias = torch.randn_like(model.logits_bias)


def replace_module(model):
    model.decoder.layers[0] = copy.deepcopy(model.decoder.layers[-1])


def change_attribute(model):
    model.decoder.layers[0].attention_norm.eps = 1.0


def recast_weights(model):
    model.half().float()


@pytest.mark.parametrize(
    "change", [update_in_place, replace_data, replace_buffer, replace_module, change_attribute, recast_weights]
)
def test_a_changed_model_gets_no_stale_result(graphs, model, change):
    check_generate(graphs, model)
    change(model)
    capture_count = check_generate(graphs, model)
    assert change is not update_in_place or capture_count == 0


@pytest.mark.parametrize("is_hook", [True, False], ids=["hook", "wrapper"])
def test_a_hook_or_a_wrapper_runs_at_every_step(graphs, model, is_hook):
    check_generate(graphs, model)
    outputs, norm = [], model.decoder.layers[0].attention_norm

    def record_output(output):
        outputs.append(output.cpu())
        return -output

    if is_hook:
        norm.register_forward_hook(lambda module, inputs, output: record_output(output))
    else:
        norm.forward = record_output
    assert check_generate(graphs, model, min_new_tokens=6, max_new_tokens=6) == 0
    assert len(outputs) == 2 * 6  # `check_generate` runs two searches


class ScaledNorm(torch.nn.LayerNorm):
    scale = 2.0

    def forward(self, states):
        return self.scale * super().forward(states)


def test_a_graph_of_a_custom_module_class_is_not_kept(graphs, model, monkeypatch):
    model.decoder.layers[0].attention_norm.__class__ = ScaledNorm
    assert check_generate(graphs, model) == 1
    monkeypatch.setattr(ScaledNorm, "scale", -1.0)
    assert check_generate(graphs, model) == 1


def test_the_cache_does_not_keep_a_model_alive_or_enter_its_copies(graphs, device):
    model = make_tiny_bart(device).float()
    check_generate(graphs, model)
    assert check_generate(graphs, pickle.loads(pickle.dumps(copy.deepcopy(model)))) == 2
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert graph_cache._workspaces == {}


def test_the_cache_is_bounded_by_count_and_by_size(graphs, model, monkeypatch):
    monkeypatch.setattr(graph_cache, "_MAX_WORKSPACES", 2)
    assert [check_generate(graphs, model, [5] * count) for count in (1, 2, 1, 3, 1, 2)] == [2, 2, 0, 2, 0, 2]
    monkeypatch.setattr(graph_cache, "get_byte_limit", lambda _: 100)
    clear_graph_cache()
    check_generate(graphs, model)
    assert graph_cache._workspaces == {}


@pytest.mark.parametrize("byte_limit", [2**30, 0], ids=["cached", "transient"])
def test_a_failed_capture_continues_eagerly(graphs, model, monkeypatch, byte_limit):
    def fail_capture(pool, step):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(type(cuda_graph.get_graph_pool(model.logits_bias.device)), "capture_graph", fail_capture)
    monkeypatch.setattr(graph_cache, "get_byte_limit", lambda _: byte_limit)
    with pytest.warns(UserWarning, match="could not capture a CUDA graph.*out of memory"):
        check_generate(graphs, model, min_new_tokens=6, max_new_tokens=6)


def test_a_search_inside_a_streamer_does_not_share_its_buffers(graphs, model):
    class SearchingStreamer:
        def put(self, tokens):
            model.generate(make_sources((2, 3), model.logits_bias.device), **OPTIONS | {"num_beams": 1})

        def end(self):
            pass

    input_ids, options = make_sources((5, 9), model.logits_bias.device), OPTIONS | {"num_beams": 1}
    expected = model.generate(input_ids, **options)
    assert_close(model.generate(input_ids, streamer=SearchingStreamer(), **options), expected)


@pytest.mark.needs_gpu(dry_run=False)
def test_threads_get_their_own_results(graphs, model):
    sources = [make_sources((3 + index, 9), "cuda") for index in range(16)]
    expected = graphs.run_eagerly(lambda: [model.generate(input_ids, **OPTIONS) for input_ids in sources])
    with ThreadPoolExecutor(4) as executor:
        assert_close(list(executor.map(lambda input_ids: model.generate(input_ids, **OPTIONS), sources)), expected)
    assert graphs.counts["captures"] <= 8


@pytest.mark.needs_gpu(dry_run=False)
def test_autocast_gets_no_stale_result(graphs, model):
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            check_generate(graphs, model)
        update_in_place(model)


@pytest.mark.needs_gpu(dry_run=False)
def test_graphs_survive_the_release_of_cublas_workspaces(graphs, model):
    check_generate(graphs, model)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert check_generate(graphs, model) == 0
