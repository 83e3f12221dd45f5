"""The whole pipeline with the backend in this process. Starting workers would be most of a small test."""

import signal
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx

import bisect_trt
from bisect_trt.state import RunState
from tests.planted import GraphBuilder, Planted


class _Here:
    pickled_runner = b""

    def __init__(self, runner, *_):
        self.runner = runner

    def runtime(self, *_):
        return self.runner.start()

    def run(self, job, *_, **__):
        return self.runner.run(job)

    def __getattr__(self, name):
        return lambda *_, **__: None


def in_process(case, backend, precision="fp32", jobs=1, **options):
    with mock.patch("bisect_trt.backends.choose.pool_for", _Here):
        return bisect_trt.bisect(*case, precision, backend, jobs, progress=False, **options)


def reduced(case, backend, precision="fp32", jobs=1, **options):
    """The result for a model and its inputs. Each reproducer in it is valid ONNX."""
    result = in_process(case, backend, precision, jobs, **options)
    assert result.findings
    for finding in result.findings:
        onnx.checker.check_model(finding.model, full_check=True)
    return result


def reproducer_of(case, backend, precision="fp32", **options):
    finding = reduced(case, backend, precision, **options).findings[0]
    assert finding.verified
    return finding.reproducer


class Builder(GraphBuilder):
    def x(self, *shape):
        return self.input(f"x{len(self.feeds)}", self.random.standard_normal(shape).astype(np.float32))

    def ints(self, *values):
        return self.constant(values, np.int64)

    def op(self, op, *operands, **attributes):
        return self.add(f"{op}_{len(self.nodes)}", op, *operands, **attributes)

    def split(self, tensor, sizes, axis):
        name = self.op("Split", tensor, self.ints(*sizes), axis=axis)
        self.nodes[-1].output.extend(f"{name}{index}" for index in range(1, len(sizes)))
        return self.nodes[-1].output


class When(Planted):
    """Spoils `node` while `holds(graph, arrays)`, where `arrays` are the inputs and constants."""

    def __init__(self, node, holds, **options):
        super().__init__(node, **options)
        self.holds = holds

    def strike(self, graph, feeds, victims):
        return super().strike(
            graph, feeds, victims if self.holds(graph, {**graph.constants, **feeds}) else []
        )


def needing_all(model):
    """Spoils the last node while no node is missing."""
    names = [node.name for node in model.graph.node]
    return Planted(names[-1], names)


def own_nodes(graph):
    return tuple(node.name for node in graph.nodes if node.op != "Cast")


def arrays_of(reproducer):
    constants = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in reproducer.model.graph.initializer
    }
    return constants | reproducer.inputs


def _within(reproducer, backend, combine):
    outputs = backend.run(reproducer.model, reproducer.inputs)
    for name, limit in reproducer.tolerances.items():
        actual, expected = outputs[name].astype(float), reproducer.expected[name].astype(float)
        if not (np.abs(actual - expected) <= combine(limit.atol, limit.rtol * np.abs(expected))).all():
            return False
    return True


def meets_tolerances(reproducer, backend):
    return _within(reproducer, backend, np.add)


def breaks_tolerances(reproducer, backend):
    """Even as Polygraphy gets them: doubled, since it takes the larger of the two."""
    return not _within(reproducer, backend, lambda *bounds: 2 * np.maximum(*bounds))


@contextmanager
def stopping_at(module, function):
    """Ctrl-C comes just as the run calls this function."""
    original, stop, stopped = getattr(module, function), RunState.stop, threading.Event()

    def interrupted(*arguments, **keywords):
        if not stopped.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert stopped.wait(30)
        return original(*arguments, **keywords)

    # Not SIGINT itself, which a test run in the background ignores.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with (
            mock.patch.object(module, function, interrupted),
            mock.patch.object(RunState, "stop", lambda state: (stop(state), stopped.set())),
        ):
            yield
    finally:
        signal.signal(signal.SIGUSR1, before)
