"""Code around a right engine that makes mistakes as it copies bytes to and from buffers."""

import numpy as np

from bisect_trt.backends.emulator import emulating
from bisect_trt.case.prepare import prepare
from bisect_trt.options import Options


def right_engine(model, feeds, precision):
    """The emulator, as a function of feeds of these shapes."""
    case = prepare(model, feeds, Options(precision=precision)).case(feeds, precision)
    run = emulating(case.build.graph, False)
    return lambda sample: run(case.bound_feeds(sample))


def memcpy(source, dtype, shape, rest=0):
    """Into a buffer of this type and shape, whose other bytes are `rest`."""
    buffer = bytearray([rest]) * (int(np.prod(shape)) * np.dtype(dtype).itemsize)
    data = source.tobytes(order="A")[: len(buffer)]
    buffer[: len(data)] = data
    return np.frombuffer(buffer, dtype).reshape(shape)


def mistyped(host, bound):
    """An input of the caller's type, in a buffer of the engine's."""
    return lambda array: memcpy(array.astype(host), bound, array.shape).astype(array.dtype)


def misread(bound, host):
    return lambda array: memcpy(array.astype(bound), host, array.shape, rest=0x3C)


def in_order(*axes):
    return lambda array: memcpy(np.ascontiguousarray(array.transpose(axes)), array.dtype, array.shape)


def read_as(*axes):
    return lambda array: array.reshape([array.shape[axis] for axis in axes]).transpose(np.argsort(axes))


def fortran(array):
    return memcpy(np.asfortranarray(array), array.dtype, array.shape)


def bgr(array):
    return array[:, ::-1]


def first_item(array):
    return memcpy(array[:1], array.dtype, array.shape)


def changing(tensors, change, names):
    return {name: change(array) if name in names else array for name, array in tensors.items()}


def swapping(tensors, one, other):
    return tensors | {one: tensors[other], other: tensors[one]}


def going_in(change, *names):
    """Each of these takes the engine and the samples, and gives the outputs that the code saves."""
    return lambda engine, samples: [engine(changing(feeds, change, names)) for feeds in samples]


def coming_out(change, *names):
    return lambda engine, samples: [changing(engine(feeds), change, names) for feeds in samples]


def swapped_inputs(one, other):
    return lambda engine, samples: [engine(swapping(feeds, one, other)) for feeds in samples]


def swapped_outputs(one, other):
    return lambda engine, samples: [swapping(engine(feeds), one, other) for feeds in samples]


def copied_once(name):
    return lambda engine, samples: [engine(feeds | {name: samples[0][name]}) for feeds in samples]


def read_too_early(*names):
    def saved(engine, samples):
        right = [engine(feeds) for feeds in samples]
        before = [changing(right[0], np.zeros_like, names), *right]
        return [own | {name: old[name] for name in names} for own, old in zip(right, before, strict=False)]

    return saved
