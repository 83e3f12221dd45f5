"""Looking inside an engine: its layers, and the tensors that fusion left."""

import json
import re
from contextlib import suppress
from typing import Any

from bisect_trt.backends.protocol import Layer
from bisect_trt.backends.tensorrt.bindings import Binding
from bisect_trt.backends.tensorrt.cuda import CudaError
from bisect_trt.backends.tensorrt.library import Library
from bisect_trt.backends.tensorrt.memory import Memory
from bisect_trt.errors import MachineError
from bisect_trt.tensors.spec import Tensors

DEBUG_TENSOR_LIMIT = 1 << 30


def onnx_nodes(metadata: str | None) -> tuple[str, ...]:
    """The names in `[ONNX Layer: name]` groups, whatever separates them. A name may hold brackets."""
    groups = (metadata or "").split("[ONNX Layer: ")[1:]
    # Inside a local function, more fields follow the name.
    names = (group.rpartition("]")[0].partition(" | ")[0] for group in groups)
    return tuple(dict.fromkeys(filter(None, names)))


def engine_layers(library: Library, engine: Any, context: Any) -> tuple[Layer, ...]:
    inspector = engine.create_engine_inspector()
    text = ""
    if inspector is not None:
        inspector.execution_context = context
        with suppress(UnicodeDecodeError):  # TensorRT can cut a long name in the middle of a character.
            text = inspector.get_engine_information(library.trt.LayerInformationFormat.JSON) or ""
    layers = parse_layers(text)
    if not layers:
        library.log.add(f"The engine inspector listed no layers: {text[:500]}")
    return layers


def parse_layers(text: str) -> tuple[Layer, ...]:
    """The format is undocumented and varies by version, so take what is there."""
    layers = []
    for row in _rows(text):
        if isinstance(row, dict):
            nodes = onnx_nodes("".join(map(str, _listed(row.get("Metadata")))))
            outputs = tuple(filter(None, map(_name, _listed(row.get("Outputs")))))
            layers.append(Layer(_name(row), nodes, outputs))
        elif isinstance(row, str):
            layers.append(Layer(row, (), ()))
    return tuple(layers)


def _rows(text: str) -> list[Any]:
    # Not strict, because the metadata's separator is a raw control character.
    decoder = json.JSONDecoder(strict=False)
    with suppress(ValueError):
        document = decoder.decode(text)
        return _listed(document.get("Layers") if isinstance(document, dict) else document)
    # One name with an unescaped quote should not cost the other layers.
    rows = []
    for start in re.finditer(r'\{\s*"Name"', text):
        with suppress(ValueError):
            rows.append(decoder.raw_decode(text, start.start())[0])
    return [row for row in rows if "Outputs" in row]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _name(item: Any) -> str:
    return str(item.get("Name", "") if isinstance(item, dict) else item)


def listen_for_debug_tensors(library: Library, context: Any, memory: Memory) -> Any:
    """Return a listener whose `tensors` fill while the engine runs, or None before TensorRT 10.12."""
    trt = library.trt
    if not hasattr(type(context), "unfused_tensors_debug_state"):
        return None

    class Listener(trt.IDebugListener):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.tensors: Tensors = {}
            self.room = DEBUG_TENSOR_LIMIT

        def process_debug_tensor(
            self, address: int, location: Any, dtype: Any, shape: Any, name: str, stream: int
        ) -> bool:
            # TensorRT swallows what is raised here.
            try:
                binding = Binding(name, dtype.name, tuple(shape), location == trt.TensorLocation.HOST)
                if binding.nbytes > self.room:
                    library.log.add("Some debug tensors were left out, to bound memory")
                elif address:
                    memory.gpu.synchronize()
                    data = memory.read(address, binding.nbytes, on_host=binding.on_host)
                    self.tensors[name] = binding.decode(data)
                    self.room -= binding.nbytes
            except (CudaError, MachineError, ValueError) as error:
                library.log.add(f"The debug tensor '{name}' could not be read: {error}")
            return True

    listener = Listener()
    context.set_debug_listener(listener)
    context.unfused_tensors_debug_state = True
    return listener
