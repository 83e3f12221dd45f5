"""Reads .npy and .npz, checking each header against the bytes that follow it."""

import io
import math
import warnings
import zipfile

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from bisect_trt.errors import InputError
from bisect_trt.tensors.dtypes import DType
from bisect_trt.tensors.refusal import check_expanded_size, located, quoted, refused_as
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.spec import Array


def decode_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    shape, fortran_order, dtype = _read_header(stream)
    if dtype.hasobject:
        raise InputError("holds an object array, which is a pickle and is never read; save plain arrays")
    if dtype == np.dtype("V2"):  # How numpy saves bf16.
        dtype = np.dtype(ml_dtypes.bfloat16)
    elif dtype.kind not in "biufcSU" or dtype.itemsize <= 0:  # numpy 1 lets a huge size wrap around.
        raise InputError(f"holds elements of type {quoted(dtype.str)}, which are neither numbers nor strings")
    count, available = math.prod(shape), len(data) - stream.tell()
    if min(shape, default=0) < 0 or count * dtype.itemsize > available:
        raise InputError(
            f"truncated or damaged: its header claims {dtype.name} of shape {quoted(list(shape))}, "
            f"but {available:,} bytes follow"
        )
    with refused_as("not a valid .npy array"):
        flat = np.frombuffer(data, dtype, count, offset=stream.tell())
        return flat.reshape(shape, order="F" if fortran_order else "C").copy()


def read_npy(data: bytes) -> list[Sample]:
    return [Sample.unnamed([decode_npy(data)])]


def read_npz(data: bytes) -> list[Sample]:
    with refused_as("not a valid .npz archive"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        check_expanded_size(sum(member.file_size for member in members), "unpacking it")
        arrays: dict[str, object] = {
            member.filename.removesuffix(".npy"): _read_member(archive, member) for member in members
        }
    # These are the names that np.savez gives to arrays passed without one.
    positional = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return [Sample(arrays, positional)]


def _read_header(stream: io.BytesIO) -> tuple[tuple[int, ...], bool, DType]:
    # Python's parser warns on stderr about some damaged headers before it fails.
    with refused_as("not a valid .npy array"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        major, _ = npy_format.read_magic(stream)
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        try:
            return read(stream)
        except MemoryError:  # How that parser reports a full stack.
            raise InputError("not a valid .npy array (its header is nested too deeply)") from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with located(quoted(member.filename)):
        if not member.filename.endswith(".npy"):
            raise InputError("not a .npy array; pickles and torch.save archives are never read")
        # zipfile bounds the output of these two methods alone, and only when `read` is given a size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError("packed by a method that numpy does not use; save it with np.savez_compressed")
        with archive.open(member) as stream:
            return decode_npy(stream.read(member.file_size))
