import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, settings

from emospike.utils.devices import count_gpus

# Without a GPU, Triton's interpreter runs the GPU kernels. It must be chosen before they are imported.
GPU = "cuda:0" if count_gpus() else "interpreter"
if GPU == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
REAL_DATA = Path(os.environ.get("EMOSPIKE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["EMOSPIKE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def gpu():
    """The device name of the first GPU, or "interpreter" without one."""
    pytest.importorskip("triton")
    return GPU


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def backend(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def hazard_checker(gpu, monkeypatch):
    """Fails the test at a data race in any Triton kernel. It is None on a real GPU."""
    if gpu != "interpreter":
        return None
    from hazards import HazardChecker

    return HazardChecker(monkeypatch)


@pytest.fixture(params=["cpu", "gpu-resident", "gpu-stepped"])
def schedule_backend(request, monkeypatch):
    """The CPU, or the GPU under the hazard checker with one schedule forced, and tiles that split small layers."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue("hazard_checker")
    monkeypatch.setattr("emospike.kernels.gpu.layout._choose_schedule", lambda plan: request.param.removeprefix("gpu-"))
    monkeypatch.setattr("emospike.kernels.gpu.layout.MIN_TILE", 32)
    return GPU


@pytest.fixture(scope="session")
def real():
    """The directory of the real corpora. The test is skipped without it."""
    if not REAL_DATA.is_dir():
        pytest.skip("needs the real corpora, which can't be redistributed; set EMOSPIKE_TEST_DATA")
    return REAL_DATA


@pytest.fixture(scope="session")
def demo():
    """A function that returns the demo dataset of a modality, which is loaded once per session."""
    from functools import cache

    import emospike

    return cache(lambda modality: emospike.load_dataset(f"demo-{modality}"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A function that runs a command in an empty directory, and returns its JSON, its text or, with `fails`, stderr."""
    from emospike_cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        if fails:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run
