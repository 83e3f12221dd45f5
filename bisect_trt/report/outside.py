"""What a result says of a saved engine or saved outputs, beside our own build of the model."""

from bisect_trt.report import wording
from bisect_trt.result import Rebuild, Result


def rebuild_text(result: Result, rebuild: Rebuild) -> str:
    runtime = rebuild.runtime
    ours = f"Built here on {wording.RUNTIMES.get(runtime.name, runtime.name)} {runtime.version}".strip()
    theirs = f"the saved engine {result.saved_engine}" if result.saved_engine else "the saved outputs"
    if rebuild.same_fault:
        return f"{ours}, the model shows the same fault as {theirs}. What follows is of this build."
    if rebuild.verdict == result.verdict:
        return f"{ours}, the model is wrong too, but not just as in {theirs}. What follows is of this build."
    if rebuild.verdict == "healthy":
        place = "how the saved engine was built" if result.saved_engine else "your build or your code"
        return f"{ours}, the model is right. So the difference lies in {place}."
    if rebuild.verdict == "untested":
        return f"{ours}, the model could not be tested."
    return f"{ours}, the model has another fault: {wording.VERDICTS[rebuild.verdict].lower()}."


def next_step(result: Result) -> str | None:
    """None where nothing that was saved has a say in it."""
    rebuild = result.rebuild
    if result.verdict == "integration":
        return "Fix that, save the outputs again and run again. There is nothing to report upstream."
    if not rebuild or result.backend != "observed" or rebuild.verdict == "untested":
        return None
    if rebuild.verdict != "healthy":
        return (
            f"Run again without {'--engine' if result.saved_engine else '--observed'} to reduce that fault."
        )
    build = "Compare the model file, the TensorRT version and the builder's flags with those of your build."
    if result.saved_engine:
        return f"{build} --trtexec builds with your own command's flags."
    return f"{build} To tell your build from your code, give your engine's file with --engine."
