"""What a trtexec command says of a run, joined with the caller's own options."""

import logging
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bisect_trt.errors import InputError
from bisect_trt.options import Options, listed_shapes, unquoted
from bisect_trt.tensors.refusal import closest_name_hint, quoted
from bisect_trt.trtexec.known import NO_EFFECT, OTHER_ENGINE
from bisect_trt.trtexec.line import flags_of

if TYPE_CHECKING:
    from bisect_trt.graph.model import Graph

_PROFILE = {"--minShapes": "min_shapes", "--optShapes": "opt_shapes", "--maxShapes": "max_shapes"}
_PLUGINS = ("--plugins", "--staticPlugins", "--dynamicPlugins")
_MIB_IN = {"B": 2**-20, "K": 2**-10, "M": 1, "G": 2**10}
_PLAIN_FORMATS = re.compile(r"((fp32|int32|int64|bool):chw,?)+")


class Call(NamedTuple):
    model: Any
    inputs: Any
    options: Options


def read_call(model: Any, inputs: Any, trtexec: str | None = None, **keywords: Any) -> Call:
    """The caller's options may add to the command, and may not contradict it."""
    own = Options.named(**keywords)
    if trtexec is None:
        return Call(model, inputs, own)
    if not isinstance(trtexec, str):
        raise InputError(f"trtexec must be the command as one string, not {quoted(trtexec)}.")
    line = _Line(trtexec)
    model = _one_of(model, line.path("--onnx"), "model", "--onnx")
    inputs = _one_of(inputs, line.raw_inputs(model), "inputs", "--loadInputs")
    # Other inputs have shapes of their own.
    needs_shapes = inputs is None or "--loadInputs" in line.values
    keywords["engine"] = _one_of(own.engine, line.path("--loadEngine"), "engine", "--loadEngine")
    said = line.builder() | line.shapes(model, needs_shapes) | line.precision(model)
    line.refuse_the_rest()
    theirs = Options.named(**said)
    added = {name: value for name, value in said.items() if value is not None}
    for name in "keep_fp32", "plugins":
        keywords[name] = (*getattr(own, name), *added.pop(name, ()))
    for name in filter(keywords.__contains__, added):
        mine, other = getattr(own, name), getattr(theirs, name)
        if _is_given(keywords[name]) and mine != other:
            raise InputError(
                f"The trtexec command sets {name.replace('_', '-')} to {other!r}, "
                f"and your other options set it to {mine!r}. Leave one out."
            )
    return Call(model, inputs, Options.named(**keywords | _defaults(own, theirs, needs_shapes) | added))


def _defaults(own: Options, theirs: Options, needs_shapes: bool) -> dict[str, Any]:
    """What trtexec does where its command is silent. The caller's own options come first."""
    if theirs.allow_tf32 is False and own.precision == "tf32":
        raise InputError("The trtexec command turns TF32 off, and --tf32 turns it on. Leave one out.")
    defaults: dict[str, Any] = {}
    if own.allow_tf32 is None and own.precision != "fp32":
        defaults["allow_tf32"] = True
    if needs_shapes and not own.shapes:
        defaults["shapes"] = theirs.opt_shapes
    return defaults


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value not in ((), [], {})


def _one_of(own: Any, theirs: Path | None, what: str, flag: str) -> Any:
    is_same = theirs and isinstance(own, str | os.PathLike) and Path(own).resolve() == theirs.resolve()
    if own is not None and theirs and not is_same:
        raise InputError(f"The trtexec command names its own {what} with {flag}. Leave out one of the two.")
    return theirs if own is None else own


class _Line:
    """Each method takes the flags that it honours, so those that are left are not."""

    def __init__(self, text: str) -> None:
        flags = _of_used_profile(flags_of(text))
        self._plugins = [_expanded(value) for flag, value in flags if flag in _PLUGINS]
        self.values: dict[str, str] = {}
        for flag, value in flags:
            if flag not in (*_PLUGINS, *NO_EFFECT) and self.values.setdefault(flag, value) != value:
                raise InputError(f"The trtexec command gives {flag} twice.")
        self._taken = {*_PLUGINS}

    def path(self, flag: str) -> Path | None:
        return _expanded(value) if (value := self._value(flag)) else None

    def raw_inputs(self, model: Any) -> Path | None:
        files = _by_input(self._pairs("--loadInputs"), model)
        listed = ",".join(f"{name}:{_expanded(file)}" for name, file in files.items())
        return Path(listed) if listed else None

    def builder(self) -> dict[str, Any]:
        level = self._whole_number("--builderOptimizationLevel")
        return {
            "optimization_level": None if level == -1 else level,
            "workspace": self._workspace(),
            "device": self._whole_number("--device"),
            "plugins": self._plugins,
        }

    def shapes(self, model: Any, needs_shapes: bool) -> dict[str, Any]:
        given = {flag: self._value(flag) for flag in (*_PROFILE, "--shapes")}
        low, opt, high, fed = (_by_input(listed_shapes(value, flag), model) for flag, value in given.items())
        if (low or high) and not (low and opt and high):
            raise InputError("trtexec takes --minShapes and --maxShapes only together, with --optShapes.")
        said = {"shapes": opt | fed} if fed and needs_shapes else {}
        # trtexec pins an input that has only an opt shape, or only one to run with.
        if (opt or fed) and "--loadEngine" not in self.values:
            for name, shapes in zip(_PROFILE.values(), (low, opt, high), strict=True):
                said[name] = fed | opt | shapes
        return said

    def precision(self, model: Any) -> dict[str, Any]:
        is_strong, has_no_tf32 = self._has("--stronglyTyped"), self._has("--noTF32")
        has_no_tf32 |= self._value("NVIDIA_TF32_OVERRIDE") == "0"
        said: dict[str, Any] = {"allow_tf32": False} if has_no_tf32 else {}
        low = [name for name in ("fp16", "bf16") if self._has(f"--{name}")]
        for flag in "--inputIOFormats", "--outputIOFormats":
            if _PLAIN_FORMATS.fullmatch(self.values.get(flag, "")):
                self._taken.add(flag)
        # These only allow the types of a model's own Q/DQ nodes. With none, TensorRT would choose scales.
        if (narrow := self.values.keys() & {"--int8", "--fp8", "--int4"}) and (is_strong or _has_qdq(model)):
            self._taken |= narrow
        if is_strong:
            if low:
                _warn(f"trtexec ignores --{low[0]} beside --stronglyTyped, so the model keeps its own types.")
            self._has("--precisionConstraints")
            return said | {"strongly_typed": True}
        if len(low) > 1:
            raise InputError("bisect-trt cannot honour --fp16 with --bf16. Test one at a time.")
        return said | {"precision": next(iter(low), None)} | self._layer_precisions(low)

    def refuse_the_rest(self) -> None:
        left = [flag for flag in self.values if flag not in self._taken]
        if unknown := [flag for flag in left if flag not in OTHER_ENGINE]:
            hint = closest_name_hint(unknown[0], [*self._taken, *NO_EFFECT, *OTHER_ENGINE])
            raise InputError(f"bisect-trt does not know trtexec's flag {quoted(unknown[0])}{hint}.")
        if refused := [flag for flag in left if self.values[flag] != OTHER_ENGINE.get(flag)]:
            them = "them" if refused[1:] else "it"
            raise InputError(
                f"bisect-trt cannot honour {', '.join(refused)}, which can change an engine's results. "
                f"Leave {them} out to test the engine without {them}, or judge a saved engine with --engine."
            )

    def _layer_precisions(self, low: list[str]) -> dict[str, Any]:
        computed, written = (self._pairs(flag) for flag in ("--layerPrecisions", "--layerOutputTypes"))
        constraints = self._value("--precisionConstraints") or "none"
        if constraints not in ("none", "obey", "prefer"):
            raise InputError(f"--precisionConstraints is none, obey or prefer, not {quoted(constraints)}.")
        if constraints == "none":
            if computed or written:
                _warn("trtexec ignores --layerPrecisions without --precisionConstraints, so none is applied.")
            return {}
        # Casting the graph is how every other layer is forced into 16 bits.
        rest = {("*", name) for name in low}
        kept = [layer for layer, kind in computed.items() if kind == "fp32"]
        for flag, pairs in ("--layerPrecisions", computed), ("--layerOutputTypes", written):
            for layer, kind in pairs.items():
                if (layer, kind) not in rest and not (layer in kept and set(kind.split("+")) == {"fp32"}):
                    raise InputError(
                        f"bisect-trt cannot honour {quoted(f'{layer}:{kind}')} in {flag}. "
                        "It can only keep a whole layer in fp32."
                    )
        # One pattern for all, since trtexec lets a name match nothing.
        pattern = "|".join(map(_wildcard, kept))
        return {
            "keep_fp32": [f"({pattern})"] if kept else [],
            "strongly_typed": bool(rest & computed.items()) or None,
        }

    def _workspace(self) -> int | None:
        pools = self._pairs("--memPoolSize")
        if size := self._value("--workspace"):
            pools.setdefault("workspace", size)
        # DLA's pools act only beside a flag that is refused.
        if other := [pool for pool in pools if pool != "workspace" and not pool.startswith("dla")]:
            raise InputError(f"bisect-trt cannot honour {quoted(other[0])} in --memPoolSize.")
        if "workspace" not in pools:
            return None
        if not (match := re.fullmatch(r"(\d{1,15}\.?\d*)([BKMG]?)", pools["workspace"].upper())):
            # trtexec reads only the last letter, so it would take 2048MiB for 2048 bytes.
            raise InputError(f"The workspace {quoted(pools['workspace'])} is not like 2048, 2048M or 2G.")
        return max(math.ceil(float(match[1]) * _MIB_IN[match[2] or "M"]), 1)

    def _pairs(self, flag: str) -> dict[str, str]:
        items = (
            item.strip().rpartition(":") for item in (self._value(flag) or "").split(",") if item.strip()
        )
        return {unquoted(name): value for name, _, value in items}

    def _whole_number(self, flag: str) -> int | None:
        if (value := self._value(flag)) and not re.fullmatch(r"-?\d{1,9}", value):
            raise InputError(f"trtexec's {flag} must be a whole number, not {quoted(value)}.")
        return int(value) if value else None

    def _value(self, flag: str) -> str | None:
        self._taken.add(flag)
        if self.values.get(flag) == "":
            raise InputError(f"trtexec's {flag} needs a value.")
        return self.values.get(flag)

    def _has(self, flag: str) -> bool:
        self._taken.add(flag)
        return flag in self.values


def _of_used_profile(flags: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """An engine may have several profiles, and trtexec runs one."""
    used = current = dict(flags).get("--useProfile", "0")
    if used not in ([value for flag, value in flags if flag == "--profile"] or [used]):
        raise InputError(f"The trtexec command has no --profile={used} to run.")
    kept = []
    for flag, value in flags:
        if flag == "--profile":
            current = value
        elif flag != "--useProfile" and (current == used or flag not in _PROFILE):
            kept.append((flag, value))
    return kept


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(os.path.expandvars(path)))  # noqa: PTH111


def _wildcard(name: str) -> str:
    return ".*".join(map(re.escape, name.split("*", 1)))


def _by_input[T](given: dict[str, T], model: Any) -> dict[str, T]:
    """A name with a `*` stands for each input that it fits, unless that has an entry of its own."""
    found = {name: value for name, value in given.items() if "*" not in name}
    if len(found) == len(given) or not (graph := _graph_of(model)):
        return given
    for pattern in (name for name in given if "*" in name):
        fitting = [name for name in graph.inputs if re.fullmatch(_wildcard(pattern), name)]
        found = dict.fromkeys(fitting or [pattern], given[pattern]) | found
    return found


def _has_qdq(model: Any) -> bool:
    graph = _graph_of(model)
    return graph is not None and any(node.op == "DequantizeLinear" for node in graph.nodes)


def _graph_of(model: Any) -> "Graph | None":
    import onnx  # Here, so that no other command waits for it.

    from bisect_trt.graph.load import load_model

    return load_model(model).graph if isinstance(model, str | os.PathLike | onnx.ModelProto) else None


def _warn(text: str) -> None:
    logging.getLogger(__name__).warning(text)
