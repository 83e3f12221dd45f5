"""The command's flags. It imports little, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from bisect_trt.errors import BisectError, InputError

_EXAMPLES = """\b
Examples:
  bisect-trt model.onnx --bf16 --inputs inputs.json
  bisect-trt model.onnx --fp16 --shape pixels:1x3x224x224
  bisect-trt model_fp16.onnx --reference model.onnx --inputs inputs.npz
  bisect-trt model.onnx --fp16 --inputs in.json --observed out.json

\b
Exit status: 0 healthy, 1 a fault was found, 2 bad call or input, 3 no answer.
"""

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(group: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=group, show_default=False, **settings)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"bisect-trt {version('bisect-trt')}")
        raise typer.Exit


@app.command(epilog=_EXAMPLES, no_args_is_help=True)
def command(
    models: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL...", help="One ONNX file, or several for a checklist.", show_default=False
        ),
    ],
    fp16: Annotated[bool, _option("Precision", "Build in fp16.", "--fp16")] = False,
    bf16: Annotated[bool, _option("Precision", "Build in bf16.", "--bf16")] = False,
    fp32: Annotated[bool, _option("Precision", "Build in fp32, with TF32 off.", "--fp32")] = False,
    tf32: Annotated[bool, _option("Precision", "Build in fp32, with TF32 on.", "--tf32")] = False,
    keep_fp32: Annotated[
        list[str] | None,
        _option("Precision", "A node, pattern or operator to keep in fp32. Repeatable.", metavar="NODES"),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        _option(
            "Data",
            "Polygraphy or plain JSON, .npz, .npy, safetensors or a folder. Repeatable. Made up if left out.",
            metavar="PATH",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None, _option("Data", "The shape of a made-up input. Repeatable.", metavar="NAME:1x3")
    ] = None,
    reference: Annotated[
        Path | None, _option("Data", "The fp32 model that a 16-bit one was cast from.", metavar="PATH")
    ] = None,
    observed: Annotated[
        Path | None, _option("Data", "Judge tensors saved elsewhere. Needs no GPU.", metavar="PATH")
    ] = None,
    atol: Annotated[float | None, _option("Data", "Your own absolute bound on the outputs.")] = None,
    rtol: Annotated[float | None, _option("Data", "Your own relative bound on the outputs.")] = None,
    backend: Annotated[
        str,
        _option(
            "Engine", "auto (the default), tensorrt, tensorrt-rtx, emulator or module:Class.", metavar="NAME"
        ),
    ] = "auto",
    strongly_typed: Annotated[
        bool,
        _option(
            "Engine", "On TensorRT 10, cast the graph instead of setting a builder flag.", "--strongly-typed"
        ),
    ] = False,
    plugin: Annotated[
        list[Path] | None, _option("Engine", "A plugin library to load. Repeatable.", metavar="PATH")
    ] = None,
    optimization_level: Annotated[
        int | None, _option("Engine", "The builder's level, 0 to 5.", metavar="N")
    ] = None,
    workspace: Annotated[
        int | None, _option("Engine", "The builder's workspace limit.", metavar="MIB")
    ] = None,
    device: Annotated[int, _option("Engine", "The GPU's index.", metavar="N")] = 0,
    jobs: Annotated[
        int | None, _option("Time", "Engines to build at once. Default: one a core, up to 8.", metavar="N")
    ] = None,
    time_limit: Annotated[
        float | None, _option("Time", "Stop with the best reproducer so far.", metavar="SECONDS")
    ] = None,
    timeout: Annotated[
        float | None, _option("Time", "When one build and run counts as a hang.", metavar="SECONDS")
    ] = None,
    out: Annotated[
        Path | None, _option("Output", "The result folder. Default: bisect-<model name>.", metavar="DIR")
    ] = None,
    as_json: Annotated[
        bool, _option("Output", "Print result.json instead of the summary.", "--json")
    ] = False,
    anonymize: Annotated[
        bool, _option("Output", "Rename everything in the reproducer.", "--anonymize")
    ] = False,
    include_data: Annotated[
        bool, _option("Output", "Allow real values in reproducer.zip.", "--include-data")
    ] = False,
    verbose: Annotated[bool, _option("Output", "Show TensorRT's log.", "--verbose")] = False,
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Find out whether a TensorRT engine is wrong, at which node, why, and how to fix it."""
    from bisect_trt.command import run_command

    flags = [
        name for name, is_set in {"fp16": fp16, "bf16": bf16, "fp32": fp32, "tf32": tf32}.items() if is_set
    ]
    if len(flags) > 1:
        raise InputError(f"Choose one precision, not both --{flags[0]} and --{flags[1]}.")
    options = {
        "precision": flags[0] if flags else None,
        "backend": backend,
        "jobs": jobs,
        "reference": reference,
        "observed": observed,
        "keep_fp32": keep_fp32 or (),
        "atol": atol,
        "rtol": rtol,
        "anonymize": anonymize,
        "include_data": include_data,
        "strongly_typed": strongly_typed,
        "plugins": plugin or (),
        "optimization_level": optimization_level,
        "workspace": workspace,
        "device": device,
        "time_limit": time_limit,
        "timeout": timeout,
        "verbose": verbose,
    }
    raise typer.Exit(run_command(models, inputs or [], shape or [], out, as_json, options))


def main() -> None:
    """Status 1 means a finding, so no error may end with it, as an uncaught one would."""
    try:
        app(prog_name="bisect-trt")
    except BisectError as error:
        print(f"bisect-trt: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except MemoryError:
        print("bisect-trt: The machine ran out of memory.", file=sys.stderr)
        sys.exit(3)
    except Exception as error:
        if "--verbose" in sys.argv:
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"bisect-trt: Internal error (--verbose shows where): {error!r}", file=sys.stderr)
        sys.exit(3)
