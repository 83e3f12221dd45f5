"""The forms in which a torch module's inputs and outputs come."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.feeds import load_observed
from bisect_trt.tensors.spec import Array

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_tensor(array: Array) -> Any:
    """It shares the array's memory where it can."""
    import torch

    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if array.dtype.isbuiltin != 2:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def examples_for(module: Any, inputs: Any) -> Iterator[Arguments]:
    import torch

    if isinstance(inputs, str | os.PathLike):
        device = next(chain(module.parameters(), module.buffers()), torch.empty(0)).device
        for saved in load_observed(inputs):
            tensors = {key: as_tensor(array).to(device) for key, array in saved.items()}
            yield _as_arguments(_without_labels(module, tensors))
        return
    is_iterable = isinstance(inputs, Iterable | torch.utils.data.Dataset)
    is_one = isinstance(inputs, torch.Tensor | np.ndarray | tuple | Mapping) or not is_iterable
    if isinstance(inputs, list):
        samples = (_without_labels(module, each) for each in inputs)
        are_samples = all(isinstance(each, tuple | Mapping) and _fits(module, each) for each in samples)
        is_one = not inputs or (_fits(module, inputs) and not are_samples)
    for example in [inputs] if is_one else inputs:
        yield _as_arguments(example if is_one else _without_labels(module, example))


def _without_labels(module: Any, sample: Any) -> Any:
    """A key that looks like a misspelt parameter stays, so that it is refused."""
    names = inspect.signature(module.forward).parameters
    if not isinstance(sample, Mapping) or any(each.kind is each.VAR_KEYWORD for each in names.values()):
        return sample
    return {key: value for key, value in sample.items() if key in names or get_close_matches(key, names)}


def _fits(module: Any, example: Any) -> bool:
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    with suppress(TypeError):
        return bool(inspect.signature(module.forward).bind(*args, **kwargs))
    return False


def _as_arguments(example: Any) -> Arguments:
    if not named_tensors(example):
        raise InputError(
            "A module needs example inputs that hold a torch tensor: one tensor, "
            "a tuple of positional arguments or a dict of keyword arguments."
        )
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example), {}) if isinstance(example, tuple | list) else ((example,), {})


def tensors_in(value: Any) -> list[Any]:
    import torch
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def tensors_like(first: Arguments, other: Arguments) -> list[Any]:
    """Copies of the other sample's tensors, in the order of the first's."""
    import torch
    from torch.utils._pytree import tree_flatten_with_path

    def form(leaves: Mapping[Any, Any]) -> dict[Any, Any]:
        return {path: torch.Tensor if torch.is_tensor(leaf) else leaf for path, leaf in leaves.items()}

    wanted, given = (dict(tree_flatten_with_path(each)[0]) for each in (first, other))
    if form(wanted) != form(given):
        raise InputError("The samples of a module may differ only in their tensors, not in other arguments.")
    return [given[path].detach().clone() for path, leaf in wanted.items() if torch.is_tensor(leaf)]


def named_tensors(value: Any, name: str = "") -> dict[str, Any]:
    """The tensors in nested containers, named by their place. Other things, such as a cache, are left out."""
    import torch

    if torch.is_tensor(value):
        return {name or "output": value}
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        name, fields = name or "output", dict(enumerate(value))
    else:
        return {}
    tensors = {}
    for key, item in fields.items():
        tensors.update(named_tensors(item, f"{name}_{key}" if name else str(key)))
    return tensors
