"""Installing replaces no runtime, and a missing piece gets the command for this machine."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from bisect_trt.backends.tensorrt import TensorRTRunner, cuda, installed, installing
from bisect_trt.backends.tensorrt.installing import fitted_requirement
from bisect_trt.errors import MachineError
from tests.backends.running_fake import install


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(driver, is_jetson=False):
        for module in installing, cuda:
            monkeypatch.setattr(module, "driver_cuda", lambda: driver)
        monkeypatch.setattr(installing, "_JETSON_RELEASE", tmp_path if is_jetson else tmp_path / "absent")

    return set_up


@pytest.mark.parametrize(
    ("requirement", "packages", "driver", "fitted"),
    [
        ("onnxruntime>=1.30", ["onnxruntime", "onnxruntime-extensions"], 13, "onnxruntime>=1.30"),
        ("onnxruntime>=1.30", ["onnxruntime", "onnxruntime_gpu"], 13, "onnxruntime-gpu"),
        ("tensorrt>=10.0", ["tensorrt_cu12", "tensorrt_cu12_libs"], 13, "tensorrt-cu12"),
        ("tensorrt>=10.0", ["tensorrt"], 12, "tensorrt"),
        ("tensorrt>=10.0", ["tensorrt-rtx"], 13, "tensorrt>=10.0"),
        ("tensorrt>=10.0", [], 12, "tensorrt-cu12>=10.0"),
        ("tensorrt-rtx>=1.4", ["tensorrt_rtx_cu12"], 13, "tensorrt-rtx-cu12"),
        ("tensorrt-rtx==1.6.1.120", ["tensorrt_rtx_cu12"], 12, "tensorrt-rtx==1.6.1.120"),
        ("cuda-bindings>=12.8", [], 12, "cuda-bindings>=12.8,<13"),
        ("cuda-bindings>=12.8", [], None, "cuda-bindings>=12.8"),
    ],
)
def test_a_requirement_suits_what_is_there(machine, requirement, packages, driver, fitted):
    machine(driver)
    assert fitted_requirement(requirement, packages) == fitted


def test_a_jetson_gets_no_tensorrt_from_pip(machine):
    machine(13, is_jetson=True)
    assert fitted_requirement("tensorrt>=10.0", []) is None


@pytest.mark.parametrize(
    ("missing", "driver", "is_jetson", "command"),
    [
        ("tensorrt", 12, False, "pip install tensorrt-cu12$"),
        ("tensorrt", 13, False, "pip install tensorrt$"),
        ("tensorrt", 13, True, "apt install python3-libnvinfer"),
        ("cuda.bindings.driver", 12, False, r'pip install "cuda-bindings==12\.\*"'),
        ("cuda.bindings.driver", 13, False, r'pip install "cuda-bindings==13\.\*"'),
    ],
)
def test_a_missing_piece_gets_its_command(
    machine, monkeypatch, tmp_path, missing, driver, is_jetson, command
):
    machine(driver, is_jetson)
    install(tmp_path / "site", "10.16.1.11")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(MachineError, match=command):
        TensorRTRunner("tensorrt").start()


@pytest.mark.parametrize(("version", "expected"), [("10.16.1.11", "tensorrt"), ("1.4.0.76", "tensorrt-rtx")])
def test_the_proxy_of_torch_tensorrt_hides_nothing(monkeypatch, tmp_path, version, expected):
    install(tmp_path, version)
    monkeypatch.syspath_prepend(tmp_path)
    proxy = ModuleType("tensorrt")
    proxy.__spec__ = ModuleSpec("tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt", proxy)
    assert installed()[0] == expected
