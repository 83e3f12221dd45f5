"""The JavaScript libraries that the page inlines, read from the pip packages that ship them."""

import importlib.util
from pathlib import Path

from bisect_trt.errors import MachineError


def plotting_library() -> str:
    return _read("bokeh", "server/static/js/bokeh.min.js", "server/static/js/bokeh-api.min.js")


def layout_library() -> str:
    """Netron's dagre. Graphviz's wheels need X11 libraries, which CUDA containers lack."""
    return _read("netron", "dagre.js")


def _read(package: str, *files: str) -> str:
    # Importing Bokeh would take longer than all the rest of the report.
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        raise MachineError(f"the report needs {package}; run: pip install {package}")
    return "\n".join((Path(spec.origin).parent / file).read_text("utf-8") for file in files)
