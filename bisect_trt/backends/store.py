"""Weights on their way to the workers. Each is written once, and every engine reads that file."""

import hashlib
import threading
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.backends.scratch import ScratchFolder
from bisect_trt.errors import MachineError
from bisect_trt.graph.arrays import derived, stored
from bisect_trt.graph.export import is_weight, to_model
from bisect_trt.graph.model import Graph
from bisect_trt.parallel import Stopped, in_parallel
from bisect_trt.tensors.spec import Array

# A weight of this size is worth a thread to hash, convert and write.
_LARGE_BYTES = 1 << 20


class WeightStore:
    def __init__(self, jobs: int, stop: threading.Event) -> None:
        self._jobs, self._stop = jobs, stop
        self._scratch = ScratchFolder()
        self._stored: set[str] = set()
        self._storing: dict[str, threading.Lock] = {}
        self.folder = str(self._scratch.path)

    def serialized(self, graph: Graph) -> bytes:
        """A model whose weights are files in `folder`."""
        large = [
            name
            for name, array in graph.constants.items()
            if array.nbytes > _LARGE_BYTES and is_weight(array)
        ]
        in_parallel(
            lambda name: self._store(graph.constants[name], graph.types[name].numpy), large, self._jobs
        )
        return bytes(to_model(graph, self._store).SerializeToString())

    def close(self) -> None:
        self._scratch.remove()

    def _store(self, array: Array, dtype: np.dtype[Any]) -> str:
        name = array_digest(array, dtype)
        with self._storing.setdefault(name, threading.Lock()):
            if name not in self._stored:
                self._write(name, _raw(stored(array, dtype)))
                self._stored.add(name)
        return name

    def _write(self, name: str, content: memoryview) -> None:
        try:
            if not self._stop.is_set():
                Path(self.folder, name).write_bytes(content)
        except OSError as error:
            # Once the run has stopped, the folder may be gone.
            if not self._stop.is_set():
                raise MachineError(f"Cannot write weights to {self.folder}: {error.strerror}.") from None
        if self._stop.is_set():
            raise Stopped


def array_digest(array: Array, dtype: np.dtype[Any]) -> str:
    def of_content() -> str:
        content = repr(array.tolist()).encode() if array.dtype.hasobject else _raw(array)
        return hashlib.sha256(content).hexdigest()[:32]

    return f"{derived(array, 'digest', of_content)}.{dtype.name}"


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
