"""How engines are built, and what builds them. Workers import this, so it stays light."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Typing = Literal["strong", "weak"]


class Product(NamedTuple):
    module: str
    title: str


# By the name of the backend and of its package, the preferred one first.
TENSORRTS = {
    "tensorrt": Product("tensorrt", "TensorRT"),
    "tensorrt-rtx": Product("tensorrt_rtx", "TensorRT for RTX"),
}
TORCH_TENSORRT = "torch-tensorrt"


@dataclass(frozen=True)
class ShapeRange:
    """The shapes of one input that an engine is built for."""

    input: str
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


# An input that it leaves out is pinned to the shape that is fed.
Profile = tuple[ShapeRange, ...]


@dataclass(frozen=True)
class Compilation:
    """How a torch module is compiled, where it does not go through ONNX."""

    # The user's compile function as `module:name`. Empty for Torch-TensorRT.
    function: str
    # Where the module and its inputs are put, such as "cuda:0".
    device: str
    # Of the whole module. A graph with fewer is a part of it.
    calls: int
    # The user's keywords as Python source, such as "use_fp32_acc=True", apart from the next two.
    options: tuple[str, ...] = ()
    torch_executed_ops: tuple[str, ...] = ()
    autocast_excluded_ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Partition:
    """How Torch-TensorRT split a module."""

    engines: int
    # How often each operator is called outside them.
    left_to_torch: dict[str, int]


@dataclass(frozen=True)
class Settings:
    # Strong: the types are in the graph. Weak (TensorRT 10): an fp32 graph and a builder flag.
    typing: Typing = "strong"
    # The builder flag of a weakly typed engine.
    weak_precision: Literal["fp16", "bf16"] | None = None
    tf32: bool = False
    optimization_level: int | None = None
    workspace_mib: int | None = None
    plugins: tuple[str, ...] = ()
    device: int = 0
    # Left out of the text by which saved probes and caches know their settings.
    profile: Profile = field(default=(), repr=False)
    compilation: Compilation | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Runtime:
    # A key of TENSORRTS, "emulator", "observed", or the class name of a user's backend.
    name: str
    version: str = ""
    gpu: str = ""
    compute_capability: str = ""
    driver: str = ""
    cuda: str = ""
    # What a torch compiler ran on, such as "torch 2.11.0".
    libraries: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_tensorrt(self) -> bool:
        return self.name in TENSORRTS
