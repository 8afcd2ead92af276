import pytest

from summ_ops.decoding import GenerationConfig


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"typical_p": 0.5}, "Unknown generation options.*typical_p.*num_beams"),
        ({"temperature": 0.5}, "temperature has no effect without do_sample"),
        ({"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ({"do_sample": True, "top_p": 0}, "top_p must be above 0"),
        ({"coverage_penalty": -1}, "coverage_penalty must be at least 0"),
        ({"forced_bos_token_id": 3, "suppress_tokens": [3]}, "forced_bos_token_id must be a token that"),
        ({"num_beams": 0}, "num_beams must be a positive integer, but is 0"),
        ({"num_beams": 10**9}, "num_beams must be at most 65,536"),
        ({"do_sample": True, "num_beams": 1, "num_return_sequences": 10**9}, "num_return_sequences must be at most 65"),
        ({"do_sample": True, "temperature": 1e60}, "temperature must be at most 1e30"),
        ({"coverage_penalty": 1e60}, "coverage_penalty must be at most 1e30"),
        ({"num_beams": 2.0}, "num_beams must be a positive integer"),
        ({"num_beams": True}, "num_beams must be a positive integer"),
        ({"max_new_tokens": None}, "max_new_tokens must be a positive integer"),
        ({"min_new_tokens": -1}, "min_new_tokens must be a non-negative integer"),
        ({"min_new_tokens": 6, "max_new_tokens": 5}, r"min_new_tokens must be at most max_new_tokens \(5\)"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size"),
        ({"num_return_sequences": 5}, r"num_return_sequences must be at most num_beams \(4\)"),
        ({"length_penalty": float("nan")}, "length_penalty must be a finite number"),
        ({"length_penalty": "2"}, "length_penalty must be a finite number"),
        ({"length_penalty": 50}, "length_penalty must be near enough to 0"),
        ({"length_penalty": -50}, "length_penalty must be near enough to 0"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"early_stopping": 1}, "early_stopping"),
        ({"suppress_tokens": 3}, "suppress_tokens must be a list of token ids"),
        ({"suppress_tokens": [-1]}, "suppress_tokens must be a list of token ids"),
    ],
)
def test_an_invalid_option_raises_with_its_name(options, message):
    with pytest.raises(ValueError, match=message):
        GenerationConfig().replace(**options)


def test_replace_does_not_modify_the_original():
    config = GenerationConfig(num_beams=2)
    assert config.replace(suppress_tokens=[5]) == GenerationConfig(num_beams=2, suppress_tokens=(5,))
    assert config.suppress_tokens == ()


def test_assigning_an_unknown_option_raises():
    with pytest.raises(AttributeError, match="typical_p"):
        GenerationConfig().typical_p = 0.5
