"""The command's flags. It imports little, so that `--help` answers at once."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from bisect_trt.errors import BisectError, InputError
from bisect_trt.settings import Precision
from bisect_trt.status import BAD_INPUT, as_error, exit_status
from bisect_trt.streams import claim_stdout, guard_streams, tell

_EXAMPLES = """\b
Examples:
  bisect-trt model.onnx --bf16 --inputs inputs.json
  bisect-trt model.onnx --fp16 --shape pixels:1x3x224x224
  bisect-trt model_fp16.onnx --reference model.onnx --inputs inputs.npz
  bisect-trt model.onnx --fp16 --inputs in.json --observed out.json
  bisect-trt --trtexec 'trtexec --onnx=model.onnx --fp16' --inputs in.npz
  bisect-trt zoo/*.onnx --bf16 --inputs 'zoo/{name}.npz'

\b
Exit status: 0 healthy, 1 a fault was found, 2 bad call or input, 3 no answer.
"""
_OWN_FLAGS = ("models", "inputs", "shape", "out", "as_json", "_", "_help")

app = typer.Typer(add_completion=False)


def _option(group: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=group, show_default=False, **settings)


def _flag(group: str, text: str, *names: str, **settings: Any) -> Any:
    # Some versions of typer would show "<bool>", as if it took a value.
    return _option(group, text, *names, metavar=" ", **settings)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"bisect-trt {version('bisect-trt')}")
        raise typer.Exit


def _print_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        print(context.get_help())
        raise typer.Exit


# typer's own --help, and its row for an argument, would show Python types.
@app.command(epilog=_EXAMPLES, add_help_option=False)
def command(
    context: typer.Context,
    models: Annotated[list[Path] | None, typer.Argument(metavar="MODEL", hidden=True)] = None,
    fp16: Annotated[bool, _flag("Precision", "Build in fp16.", "--fp16")] = False,
    bf16: Annotated[bool, _flag("Precision", "Build in bf16.", "--bf16")] = False,
    fp32: Annotated[
        bool,
        _flag(
            "Precision",
            "Build in fp32, with TF32 off. The default, unless the model is already 16-bit.",
            "--fp32",
        ),
    ] = False,
    tf32: Annotated[bool, _flag("Precision", "Build in fp32, with TF32 on.", "--tf32")] = False,
    keep_fp32: Annotated[
        list[str] | None,
        _option("Precision", "A node, pattern or operator to keep in fp32. Repeatable.", metavar="NODES"),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        _option(
            "Data",
            "A JSON, .npz, .npy or safetensors file, a folder or pattern of them, a data loader script, "
            "or NAME:FILE for raw bytes. Repeatable. Made up if left out.",
            metavar="PATH",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        _option("Data", "The shape of a made-up or raw input. Repeatable.", metavar="NAME:1x3"),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        _option("Data", "Test only the part of the model that gives these tensors.", metavar="NAME,..."),
    ] = None,
    reference: Annotated[
        Path | None, _option("Data", "The fp32 model that a 16-bit one was cast from.", metavar="PATH")
    ] = None,
    observed: Annotated[
        Path | None, _option("Data", "Judge tensors saved elsewhere. Needs no GPU.", metavar="PATH")
    ] = None,
    atol: Annotated[
        float | None, _option("Data", "Your own absolute bound on the outputs.", metavar="X")
    ] = None,
    rtol: Annotated[
        float | None, _option("Data", "Your own relative bound on the outputs.", metavar="X")
    ] = None,
    metric: Annotated[
        list[str] | None,
        _option(
            "Data",
            "Your own measure over all samples, such as top1:0.99 or logits=cosine:0.999. Repeatable.",
            metavar="NAME:BOUND",
        ),
    ] = None,
    backend: Annotated[
        str,
        _option(
            "Engine",
            "auto (the default), tensorrt, tensorrt-rtx, torch-tensorrt, emulator or module:Class.",
            metavar="NAME",
        ),
    ] = "auto",
    trtexec: Annotated[
        str | None,
        _option("Engine", "Take the model and the settings from your trtexec command.", metavar='"LINE"'),
    ] = None,
    engine: Annotated[
        Path | None, _option("Engine", "Judge a saved engine against MODEL.", metavar="FILE")
    ] = None,
    min_shapes: Annotated[
        list[str] | None, _option("Engine", "The profile's smallest shapes.", metavar="NAME:1x3,...")
    ] = None,
    opt_shapes: Annotated[
        list[str] | None, _option("Engine", "The shapes that it is tuned for.", metavar="NAME:4x3,...")
    ] = None,
    max_shapes: Annotated[
        list[str] | None, _option("Engine", "Its largest shapes.", metavar="NAME:8x3,...")
    ] = None,
    strongly_typed: Annotated[
        bool,
        _flag(
            "Engine", "On TensorRT 10, cast the graph instead of setting a builder flag.", "--strongly-typed"
        ),
    ] = False,
    plugins: Annotated[
        list[Path] | None,
        _option("Engine", "A plugin library to load. Repeatable.", "--plugin", metavar="PATH"),
    ] = None,
    optimization_level: Annotated[
        int | None, _option("Engine", "The builder's level, 0 to 5.", metavar="N")
    ] = None,
    workspace: Annotated[
        int | None, _option("Engine", "The builder's workspace limit.", metavar="MIB")
    ] = None,
    device: Annotated[int | None, _option("Engine", "The GPU's index.", metavar="N")] = None,
    trust_pt2: Annotated[
        bool, _flag("PyTorch", "Load a .pt2 model, which can run any code that it holds.", "--trust-pt2")
    ] = False,
    compile: Annotated[
        str | None, _option("PyTorch", "Your own function that compiles a .pt2 model.", metavar="MODULE:NAME")
    ] = None,
    compile_options: Annotated[
        list[str] | None,
        _option(
            "PyTorch",
            "A keyword for the compiler, such as min_block_size=1. Repeatable.",
            "--compile-option",
            metavar="KEY=VALUE",
        ),
    ] = None,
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
    as_json: Annotated[bool, _flag("Output", "Print result.json instead of the summary.", "--json")] = False,
    anonymize: Annotated[
        bool, _flag("Output", "Rename everything in the reproducer.", "--anonymize")
    ] = False,
    include_data: Annotated[
        bool, _flag("Output", "Allow real values in reproducer.zip.", "--include-data")
    ] = False,
    also_python: Annotated[
        list[Path] | None,
        _option("Output", "Run repro.py with another environment's Python too. Repeatable.", metavar="PATH"),
    ] = None,
    verbose: Annotated[bool, _flag("Output", "Show TensorRT's log.", "--verbose")] = False,
    _: Annotated[
        bool,
        _flag("Options", "Show the version and exit.", "--version", callback=_print_version, is_eager=True),
    ] = False,
    _help: Annotated[
        bool,
        _flag("Options", "Show this message and exit.", "--help", "-h", callback=_print_help, is_eager=True),
    ] = False,
) -> int:
    """Find out whether a TensorRT engine is wrong, at which node, why, and how to fix it.

    MODEL is one ONNX or .pt2 file, or several for a checklist.
    """
    from bisect_trt.backends.choose import start_workers
    from bisect_trt.backends.pool import close_workers
    from bisect_trt.options import parse_shapes
    from bisect_trt.trtexec.call import read_call

    # Every other flag is an option of the same name, or `Options.named` refuses it.
    flags = {name: value for name, value in context.params.items() if name not in _OWN_FLAGS}
    precision, *others = [name for name in get_args(Precision) if flags.pop(name)] or [None]
    if others:
        raise InputError(f"Choose one precision, not both --{precision} and --{others[0]}.")
    shapes = parse_shapes(shape or [], "--shape")
    # Any of several models would clash with one that a trtexec command names.
    given = models[0] if models and len(models) == 1 else models or None
    model, source, options = read_call(given, inputs or None, **flags, precision=precision, shapes=shapes)
    if model is None:
        raise InputError("Missing argument MODEL: give an ONNX file, or --trtexec with --onnx. See --help.")
    sources = inputs or ([source] if source else [])
    stdout = claim_stdout()
    try:
        # The workers start here, and load while the rest is imported. Each run finds them waiting.
        start_workers(options)
        from bisect_trt.command import Command

        return Command(models or [model], sources, out, as_json, options).execute(stdout)
    finally:
        close_workers()


def main() -> None:
    guard_streams()
    # numpy would start a thread for each core, and they spin while the workers need those cores to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A thread that feeds a worker would wait 5 ms behind the emulator after every small write.
    sys.setswitchinterval(0.0005)
    # As Ctrl-C does, a job's time limit keeps what was found, and leaves no temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # So does a closed terminal, unless the run is under nohup.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        status = _status(sys.argv[1:])
    except BaseException as raised:  # Left to Python, any of them would end with 1, which means a finding.
        if "--verbose" in sys.argv and not isinstance(raised, BisectError):
            traceback.print_exc()
        # Typer's usage errors have no public base class.
        usage = getattr(raised, "format_message", None)
        error = InputError(f"{usage().rstrip('.')}. See --help.") if usage else as_error(raised)
        tell(f"bisect-trt: {error}")
        status = exit_status(error)
    sys.stdout.flush()
    sys.stderr.flush()
    # Python's own exit would wait for the driver to clear the CUDA context of each killed worker.
    os._exit(status)


def _hang_up(*_: object) -> None:
    # The terminal and its shell may each send it, and a second interrupt would drop what was found.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


def _status(arguments: Sequence[str]) -> int:
    """Without typer's own main, which has other statuses for Ctrl-C and errors, and boxes its messages."""
    parser = typer.main.get_command(app)
    try:
        return int(parser.invoke(parser.make_context("bisect-trt", list(arguments or ["--help"]))))
    except typer.Exit:  # After --help or --version.
        return 0 if arguments else BAD_INPUT
