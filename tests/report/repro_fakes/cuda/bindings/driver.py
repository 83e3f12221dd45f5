"""The few driver calls that repro.py makes, over host memory."""

import ctypes
import enum

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_ILLEGAL_ADDRESS": 700})
OK = Status.CUDA_SUCCESS

blocks = {}
state = OK


def cuInit(flags):
    return (OK,)


def cuDeviceGet(index):
    return OK, index


def cuDevicePrimaryCtxRetain(device):
    return OK, "context"


def cuCtxSetCurrent(context):
    return (OK,)


def cuCtxSynchronize():
    return (state,)


def cuStreamCreate(flags):
    return OK, 1


def cuMemAlloc(size):
    assert size > 0
    block = ctypes.create_string_buffer(size)
    blocks[ctypes.addressof(block)] = block
    return OK, ctypes.addressof(block)


def cuMemcpyHtoD(device, host, size):
    assert size <= len(blocks[device])
    ctypes.memmove(device, host, size)
    return (OK,)


def cuMemcpyDtoH(host, device, size):
    assert size <= len(blocks[device])
    ctypes.memmove(host, device, size)
    return (OK,)
