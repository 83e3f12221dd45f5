"""The errors that callers see. Each message names its cause and needs no traceback."""


class BisectError(Exception):
    """The base of every error that bisect-trt raises on purpose."""


class InputError(BisectError, ValueError):
    """The call, the model or its inputs are at fault. Exit status 2."""


class MachineError(BisectError, RuntimeError):
    """The machine could not give an answer: no memory, no disk, a runtime that will not start. Status 3."""


class BuildError(BisectError):
    """What a backend raises when it cannot build the model it was given."""


class NoGpuError(MachineError):
    """TensorRT is not installed, or no GPU is visible to it."""


class GpuMemoryError(MachineError):
    """The GPU ran out of memory. Fewer engines at once may fit."""
