import pytest


@pytest.fixture(params=["bart", "t5"])
def model_family(request):
    return request.param


@pytest.fixture(params=["bart", "t5", "t5-v1.1"])
def model_variant(request):
    return request.param
