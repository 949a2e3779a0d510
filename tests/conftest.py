import gc
import os
from pathlib import Path

import pytest

NEEDS = {"real_data": "CRIALM_DATA", "download": "CRIALM_DOWNLOAD", "llama_cpp": "CRIALM_LLAMA_CPP"}
NEEDS |= {"ollama": "CRIALM_OLLAMA", "converter": "CRIALM_CONVERTER"}

# Test models are too small to gain from threads, and workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    for marker, variable in NEEDS.items():
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            pytest.skip(f"set {variable} to run this")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CRIALM_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["CRIALM_DATA"]).resolve()


@pytest.fixture(autouse=True, scope="module")
def _spare_imports_from_garbage_collection():
    """Each run collects garbage, and a walk over all that the tests import takes longer than its updates."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A data folder, a pretrained toy model, and for each trainer the flags of a run of moments."""
    from toys import make_toys

    return make_toys(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing takes longer than a toy run."""
    monkeypatch.setattr("runtime.logger.draw_curves", lambda folder: None)
