"""The pretrained model that several tasks start from."""

import pytest

from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from tests.support.training_runs import ANIMALS, FILLER_WORDS


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bart")
    texts = [(" ".join(ANIMALS + FILLER_WORDS) + " cat which ?",), (" ".join(FILLER_WORDS + ANIMALS),)] * 2
    sizes = {"hidden_size": 32, "layers": 1, "vocab_size": 330, "dropout": 0.0}
    train("bart", texts, directory, limits=Limits(max_steps=1), objective="denoising", device="cpu", **sizes)
    return directory
