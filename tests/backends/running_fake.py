"""The strict fake as an installed package, whose engines run their models on the emulator.

Workers and repro.py import it as they would TensorRT. A planted fault negates each Tanh, under one condition.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.backends.tensorrt.bindings import NUMPY_TYPES
from bisect_trt.graph.load import load_model
from tests.backends.fake_tensorrt import Driver, Machine, Node, Tensor, make_tensorrt
from tests.planted import run_spoiled

ROOT = Path(__file__).parents[2]
TYPES = {numpy_name: name for name, numpy_name in NUMPY_TYPES.items()}
machine = Machine()


def install(folder, version, fault=None):
    """Writes the modules, and returns the environment in which a script finds them."""
    name = "tensorrt_rtx" if version.startswith("1.") else "tensorrt"
    (folder / "cuda/bindings").mkdir(parents=True)
    start = f"import {__name__} as fake; fake."
    (folder / f"{name}.py").write_text(f"{start}load({name!r}, {version!r}, {fault!r}, __file__)")
    (folder / "cuda/__init__.py").touch()
    (folder / "cuda/bindings/driver.py").write_text(f"{start}load_driver()")
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}


def load(name, version, fault, path):
    engine = Engine(fault, Path(path).with_name("timed"))
    machine.on_parse, machine.time_tactics, machine.compute = engine.parse, engine.time, engine.compute
    sys.modules[name] = make_tensorrt(machine, name, version)


def load_driver():
    sys.modules["cuda.bindings.driver"] = Driver(machine)


class Engine:
    def __init__(self, fault, timed):
        self.fault, self.timed = fault, timed

    def parse(self, serialized, path):
        model = onnx.load_from_string(serialized)
        onnx.load_external_data_for_model(model, str(Path(path or ".").parent))
        self.model = load_model(model)
        graph = self.model.graph

        def tensor(name):
            kind = graph.declared.get(name, graph.type_of(name))
            shape = tuple(axis if isinstance(axis, int) else -1 for axis in kind.shape or ())
            return Tensor(name, shape, TYPES[kind.numpy.name] if kind.dtype else "FLOAT")

        machine.inputs, machine.outputs = [*map(tensor, graph.inputs)], [*map(tensor, graph.outputs)]
        machine.nodes = [
            Node(f"[ONNX Layer: {node.name}]", [*map(tensor, node.reads)], [*map(tensor, node.writes)])
            for node in graph.nodes
        ]

    def time(self, entries):
        """The first timing on this machine picks the faulty tactic, and each later one another."""
        self.tactic = entries[:4] or (b"good" if self.timed.exists() else b"bad!")
        self.timed.touch()
        return self.tactic

    def compute(self, data):
        feeds = {
            each.name: np.frombuffer(data[each.name], NUMPY_TYPES[each.type]).reshape(
                machine.shapes.get(each.name, each.shape)
            )
            for each in machine.inputs
        }
        graph = self.model.fitted(feeds)
        victims = [node for node in graph.nodes if node.op == "Tanh"] if self.strikes(data) else []
        return run_spoiled(graph, feeds, victims, np.negative)

    def strikes(self, data):
        is_dynamic = any(least != most for each in machine.profiles for least, _, most in each.values())
        last, now = machine.scratch[:8].tobytes(), hash(tuple(data.values())).to_bytes(8, signed=True)
        machine.scratch[:8] = list(now)
        return {
            None: False,
            "always": True,
            "fallback": is_dynamic and machine.strategy != "EAGER",
            "specialised": is_dynamic and machine.strategy == "EAGER",
            "state": last not in (bytes(8), now),
            "tactic": self.tactic == b"bad!",
        }[self.fault]
