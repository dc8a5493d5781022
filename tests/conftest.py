import os
from importlib.util import find_spec

import pytest
from hypothesis import settings

from harvestry import Harvestry, models
from harvestry.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith("HARVESTRY_") and name != "HARVESTRY_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HARVESTRY_HOME", str(tmp_path / "home"))


@pytest.fixture
def home():
    with Harvestry(model="english") as opened:
        yield opened


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return folder


@pytest.fixture(scope="session")
def embedder():
    return models.load(models.PRESETS["english"], Settings(runtime="onnx"))


@pytest.fixture
def embedded(monkeypatch):
    """The texts that are embedded as documents from now on."""
    from harvestry.models.fast import FastModel

    texts, real = [], FastModel.embed

    def embed(self, batch, *, query=False):
        texts.extend([] if query else batch)
        return real(self, batch, query=query)

    monkeypatch.setattr(FastModel, "embed", embed)
    return texts


@pytest.fixture
def torch_extra():
    if not find_spec("sentence_transformers"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)('needs the extra: pip install ".[torch]"')
