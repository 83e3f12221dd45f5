"""A runner in this process, on the strict fake."""

import pickle
import sys

import pytest

from bisect_trt.backends.tensorrt import TensorRTRunner
from tests.backends.fake_tensorrt import Driver, Machine, make_tensorrt


@pytest.fixture
def machine():
    return Machine()


@pytest.fixture
def install(machine, monkeypatch):
    # The runner sets this for its whole process.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")

    def install(version="10.16.1.11", **options):
        name = "tensorrt-rtx" if version.startswith("1.") else "tensorrt"
        module = make_tensorrt(machine, name.replace("-", "_"), version)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", Driver(machine))
        return pickle.loads(pickle.dumps(TensorRTRunner(name, **options)))

    return install


@pytest.fixture
def start(install):
    def start(*version):
        runner = install(*version)
        runner.start()
        return runner

    return start
