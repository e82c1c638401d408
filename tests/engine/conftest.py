import pytest

from rowpact.runtime.engines.keras.model import KerasModel
from tests.engine.asking import SMOL
from tests.engine.tiny_models import save_tiny_gemma


@pytest.fixture(scope="session")
def gemma_file(tmp_path_factory):
    return str(save_tiny_gemma(tmp_path_factory.mktemp("gemma") / "gemma.keras"))


@pytest.fixture(scope="session")
def gemma(gemma_file):
    return KerasModel(path=gemma_file, context=512).load()


@pytest.fixture(scope="session")
def smol():
    return KerasModel(preset=SMOL).load()
