"""Runs a Polygraphy data loader script."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from bisect_trt.errors import InputError
from bisect_trt.tensors.files import contents
from bisect_trt.tensors.refusal import closest_name_hint, quoted, refused_as

_CALL = re.compile(r"(.+\.py)(?::(\w+))?", re.DOTALL)
_DEFAULT_FUNCTION = "load_data"


def script_call(path: Path) -> tuple[Path, str] | None:
    """The script and the function that `loader.py` or `loader.py:function` names."""
    call = _CALL.fullmatch(str(path))
    if not call or os.path.isdir(path):  # noqa: PTH112
        return None
    return Path(call[1]), call[2] or _DEFAULT_FUNCTION


@contextmanager
def loaded_data(script: Path, function: str) -> Iterator[object]:
    """What the function returns. It may be a generator, so the script stays importable until that is read."""
    code = contents(script)
    try:
        with _importable(script) as module:
            with refused_as("the script failed"):
                exec(compile(code, script, "exec"), vars(module))
                functions = {name: value for name, value in vars(module).items() if callable(value)}
                if function not in functions:
                    raise InputError(
                        f"has no function {quoted(function)}{closest_name_hint(function, functions)}"
                    )
                data = functions[function]()
            if data is None:
                raise InputError(f"{function}() must return or yield samples, but gave None")
            yield data
    except SystemExit as stop:
        raise InputError(f"the script exited ({quoted(stop.code)}) before it gave all its samples") from stop


@contextmanager
def _importable(script: Path) -> Iterator[ModuleType]:
    """The script can import its neighbours, and a DataLoader's workers can import the script."""
    module, folder = ModuleType(script.stem), str(script.absolute().parent)
    module.__file__ = str(script.absolute())
    with ExitStack() as undo:
        sys.path.insert(0, folder)
        undo.callback(lambda: sys.path.remove(folder) if folder in sys.path else None)
        if sys.modules.setdefault(script.stem, module) is module:
            undo.callback(sys.modules.pop, script.stem, None)
        yield module
