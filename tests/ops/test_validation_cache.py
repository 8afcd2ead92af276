"""A cached signature never causes a different signature to be accepted, or to be cast differently."""

import pytest
import torch

import summ_ops
from summ_ops.ops import validation_cache
from summ_ops.ops.arguments import ArgumentValidator, apply_autocast, check_count
from summ_ops.ops.validation_cache import cache_validation
from tests.support.accuracy import assert_identical


@pytest.fixture
def validate_arguments():
    """Its `call_count` is the number of calls that missed the cache."""

    @cache_validation
    def validate_arguments(matrix, ids, count):
        validate_arguments.call_count += 1
        check_count("count", count, 0)
        validator = ArgumentValidator()
        validator.check_tensor("matrix", matrix, "BN", (torch.float32,))
        return apply_autocast(matrix), validator.check_ids("ids", ids, "B"), min(count, matrix.shape[1])

    validate_arguments.call_count = 0
    return validate_arguments


def test_casts_and_constants_are_repeated_on_new_tensors(validate_arguments):
    for _ in range(3):
        matrix, ids = torch.randn(2, 3), torch.randint(99, (2,), dtype=torch.int32)
        results = validate_arguments(matrix, ids, 7)
        assert results[0] is matrix
        assert_identical(results[1:], (ids.long(), 3))
    assert validate_arguments.call_count == 1


def test_autocast_is_part_of_the_signature(validate_arguments):
    arguments = torch.randn(2, 3, requires_grad=True), torch.zeros(2, dtype=torch.int64), 1
    for dtype in [torch.float32, torch.bfloat16, torch.float16] * 2:
        with torch.autocast("cpu", torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32):
            matrix = validate_arguments(*arguments)[0]
        assert (matrix.dtype, matrix.requires_grad) == (dtype, True)
    assert validate_arguments.call_count == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.zeros(3, dtype=torch.int64)}, "B = 2"),
        ({"ids": torch.zeros(2)}, "ids must be torch.int64"),
        ({"ids": torch.zeros(2, dtype=torch.int64, device="meta")}, "ids is on meta"),
        ({"ids": None}, "ids must be a tensor"),
        ({"ids": [0, 0]}, "ids must be a tensor"),
        ({"count": True}, "count must be an integer"),
        ({"count": 1.0}, "count must be an integer"),
        ({"count": -1}, "count must be at least 0"),
    ],
)
def test_a_similar_signature_is_rejected_every_time(validate_arguments, change, message):
    arguments = {"matrix": torch.randn(2, 3), "ids": torch.zeros(2, dtype=torch.int64), "count": 1}
    validate_arguments(*arguments.values())
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            validate_arguments(*(arguments | change).values())


def test_a_tangent_is_rejected_after_the_same_signature_passed():
    q = torch.randn(1, 1, 3, 4)
    with summ_ops.backend("reference"):
        summ_ops.window_attention(q, q, q, 1)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="q has a tangent"):
        summ_ops.window_attention(torch.autograd.forward_ad.make_dual(q, q), q, q, 1)


def test_the_cache_is_bounded(validate_arguments):
    matrix, ids = torch.randn(2, 3), torch.zeros(2, dtype=torch.int64)
    for count in range(validation_cache.MAX_SIGNATURES + 10):
        validate_arguments(matrix, ids, count)
    assert validation_cache._get_entry.cache_info().currsize == validation_cache.MAX_SIGNATURES
