"""Validation sets: many samples, from any source, with one in memory at a time."""

import errno
import itertools
import json
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bisect_trt.command import _for_model
from bisect_trt.errors import InputError, MachineError
from bisect_trt.tensors import sources, spool
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import InputSpec

SPECS = [InputSpec("x", np.dtype(np.float32), ("n",))]
LOADER = """
import numpy as np
from neighbour_of_loader import COUNT

def load_data():
    for number in range(COUNT):
        yield {"x": np.float32([number])}

def other():
    return [{"x": [7]}]

if __name__ == "__main__":
    raise RuntimeError
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def x(number, size=1):
    return np.full(size, number, np.float32)


def save(folder, numbers, size=1):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        np.savez(f"{folder}/{number}.npz", x=x(number, size))


def numbers_in(source):
    return [int(feeds["x"][0]) for feeds in load_feeds(source, SPECS)]


class Dataset:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"x": x(index), "label": lambda: "cannot be copied"}


def test_a_folder_is_read_in_natural_order_without_its_other_files():
    save("val", [10, 2])
    Path("val/3.json").write_text('{"x": [3]}')
    np.savez("val/last.npz", x=x(99))
    for name in ("README.md", "._2.npz", "config.json", "labels.npy", "make.py"):
        Path("val", name).write_text("no sample")
    assert numbers_in("val") == [2, 3, 10, 99]


def test_a_pattern_matches_unless_a_file_has_its_name():
    save("val", [10, 1, 2])
    Path("val/README").touch()
    assert numbers_in("val/*.npz") == numbers_in("val/*") == numbers_in("**/*.npz") == [1, 2, 10]
    assert numbers_in("val/[12].npz") == [1, 2]
    np.savez("val/[12].npz", x=x(5))
    assert numbers_in("val/[12].npz") == [5]


@pytest.mark.parametrize("folder", ["zoo", "zoo[1]"])
def test_a_pattern_may_hold_the_models_name_and_lie_beside_it(folder):
    save(f"{folder}/net[a]", [0, 1])
    assert numbers_in(_for_model(Path("{name}/*.npz"), Path(folder, "net[a].onnx"))) == [0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ({"x": x(number)} for number in range(3)),
        lambda: map(x, range(3)),
        lambda: ([x(number)] for number in range(3)),
        lambda: [(x(number),) for number in range(3)],
        lambda: iter(sorted(Path("val").iterdir())),
        Dataset,
    ],
)
def test_any_iterable_becomes_a_sequence(make):
    save("val", range(3))
    samples = load_feeds(make(), SPECS)
    assert len(samples) == 3
    assert [feeds["x"][0] for feeds in (*samples, *samples, samples[-2], *samples[2:])] == [0, 1, 2] * 2 + [
        1,
        2,
    ]


@pytest.mark.parametrize("value", [range(3), [0, 1, 2]])
def test_a_sequence_of_numbers_is_one_tensor(value):
    assert [feeds["x"].tolist() for feeds in load_feeds(value, SPECS)] == [[0, 1, 2]]


def test_an_array_that_a_generator_refills_is_copied():
    def refilled(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    assert numbers_in(refilled(x(0))) == [0, 1, 2]


@pytest.mark.parametrize("is_generator", [True, False])
def test_memory_does_not_grow_with_the_samples(is_generator, tmp_path, monkeypatch):
    size, count = 1 << 17, 40
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    save("val", range(count), size)
    tracemalloc.start()
    samples = load_feeds((x(number, size) for number in range(count)) if is_generator else "val", SPECS)
    total = sum(feeds["x"][0] for feeds in samples)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == sum(range(count))
    assert peak < 10 * x(0, size).nbytes
    assert not list((tmp_path / "tmp").iterdir())


def test_threads_each_get_the_sample_they_ask_for():
    samples, order = load_observed({"x": x(number, 5000)} for number in range(100)), list(range(100)) * 5
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda index: samples[index]["x"][-1], order)) == order


def test_a_file_of_many_samples_is_read_once():
    Path("all.json").write_text(json.dumps([{"x": [number]} for number in range(3)]))
    samples = load_feeds("all.json", SPECS)
    Path("all.json").unlink()
    assert [feeds["x"][0] for feeds in samples] == [0, 1, 2]


def test_a_later_file_is_refused_when_it_is_read_from_any_working_folder(monkeypatch):
    save("val", [0])
    np.savez("val/1.npz", y=x(1))
    samples = load_feeds("val", SPECS)
    monkeypatch.chdir("val")
    with pytest.raises(InputError, match=r"^val/1.npz, sample 2: input 'x' is missing"):
        samples[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ["val/0.npz", "val/absent.npz"], "^val/absent.npz: cannot be read"),
        (lambda: "val/*.npy", "matches it as a pattern"),
        (lambda: [{"y": x(0)}, "val"], "^sample 1: input 'x' is missing"),
        (lambda: iter([{"y": x(0)}, x(1)]), "^sample 1: input 'x' is missing"),
        (lambda: iter([]), "gave no samples"),
        (lambda: (x(1 // number) for number in (1, 0)), "source of inputs failed .*by zero"),
        (lambda: itertools.repeat(x(0)), "go on past 50 samples"),
        (lambda: itertools.repeat(x(0, 1000)), "the limit for a source that is read only once"),
    ],
)
def test_what_is_refused_at_the_call(make, message, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ITERATED_SAMPLES", 50)
    monkeypatch.setattr(spool, "MAX_SPOOLED_BYTES", 20_000)
    save("val", [0])
    with pytest.raises(InputError, match=message):
        load_feeds(make(), SPECS)


def test_a_full_disk_is_the_machines_fault(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(MachineError, match="No space left"):
        load_feeds(iter([x(0, 1 << 20)]), SPECS)


def test_a_loader_script_is_run():
    Path("scripts").mkdir()
    Path("scripts/loader.py").write_text(LOADER)
    Path("scripts/neighbour_of_loader.py").write_text("COUNT = 3")
    path = list(sys.path)
    assert numbers_in("scripts/loader.py") == [0, 1, 2]
    assert numbers_in(_for_model(Path("loader.py:other"), Path("scripts/net.onnx"))) == [7]
    assert sys.path == path
    assert "loader" not in sys.modules


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def load_dat(): pass", "has no function 'load_data'; the closest name is 'load_dat'"),
        ("def load_data(): pass", "gave None"),
        ("def load_data(:", "the script failed"),
        ("def load_data(): yield {'x': [1]}; yield 1 / 0", "failed .*by zero"),
        ("def load_data(): yield {'x': [1]}; yield {}", "sample 2: input 'x' is missing"),
        ("def load_data(): yield {'x': [1]}; raise SystemExit(1)", "the script exited"),
    ],
)
def test_a_bad_loader_script_is_named(code, message):
    Path("loader.py").write_text(code)
    with pytest.raises(InputError, match=f"^loader.py.*{message}"):
        load_feeds("loader.py", SPECS)
