"""Print what scripts/bench_polygraphy.py has stored, as Markdown tables. It needs no GPU.

    python scripts/bench_tables.py [FILE]

Polygraphy's time for a case is that of its faster mode among those that show the same fault in as few nodes
as bisect-trt. If neither does, the linear mode's time is a lower bound.
A time from another run is marked with †. If that run's floor was higher, it is scaled down to match.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Record = dict[str, Any]
# One case's records, by "ours", "one job", "floor", "run", a mode, or a mode and " again".
Measured = dict[str, Record]

STORE = Path(__file__).resolve().parents[1] / "benchmarks" / "polygraphy.json"
MODES = ("bisect", "linear")
STEPS = ("load", "run", "locate", "reduce", "verify", "cure")


def is_as_small(reduction: Record | None, ours: Record | None) -> bool:
    return bool(reduction and ours and reduction["same_fault"] and len(reduction["nodes"]) <= ours["nodes"])


def at_our_pace(measured: Measured) -> Measured:
    """Floors are noisy, so no time is scaled up: that could only flatter bisect-trt."""
    floor = measured["ours"]["floor"]
    return measured | {
        kind: record | {"seconds": record["seconds"] * min(floor / record["floor"], 1), "is_older": True}
        for kind, record in measured.items()
        if kind != "floor" and record["floor"] != floor
    }


@dataclass(frozen=True)
class Figure:
    value: float
    is_lower_bound: bool = False

    def __str__(self) -> str:
        return f"{'≥ ' * self.is_lower_bound}{self.value:.1f}"


def polygraphy_seconds(measured: Measured, ours: Record | None) -> Figure | None:
    """None until enough is measured to tell, and where bisect-trt has no verified reproducer."""
    if not (ours and ours["nodes"] and "bisect" in measured):
        return None
    runs = [measured[mode] for mode in MODES if mode in measured]
    # One that was stopped might have got there a moment later.
    if open_to_it := [run for run in runs if run["stopped"] or is_as_small(run, ours)]:
        fastest = min(open_to_it, key=lambda run: run["seconds"])
        return Figure(fastest["seconds"], fastest["stopped"])
    return Figure(measured["linear"]["seconds"], is_lower_bound=True) if "linear" in measured else None


def ratio(theirs: Figure | None, seconds: float) -> Figure | None:
    return theirs and replace(theirs, value=theirs.value / seconds)


def mean(ratios: Sequence[Figure | None]) -> str | None:
    if not (known := [figure for figure in ratios if figure]):
        return None
    is_lower_bound = any(figure.is_lower_bound for figure in known)
    figure = Figure(geometric_mean(figure.value for figure in known), is_lower_bound)
    return f"**{figure}**" + f" ({len(known)} of {len(ratios)})" * (len(known) < len(ratios))


def seconds_cell(record: Record) -> str:
    return f"{record['seconds']:.1f}" + "†" * ("is_older" in record)


def ours_cell(ours: Record | None) -> str | None:
    if not ours:
        return None
    otherwise = "called healthy" if ours["verdict"] == "healthy" else "no reproducer"
    return f"{seconds_cell(ours)} → {ours['nodes'] or otherwise}"


def reduction_cell(record: Record | None) -> str | None:
    if not record:
        return None
    if record["nodes"] is None:
        return f"{seconds_cell(record)}, {'stopped' if record['stopped'] else 'gave up'}"
    return f"{seconds_cell(record)} → {len(record['nodes'])}" + ", not the fault" * (not record["same_fault"])


def table(title: str, rows: Iterable[Record]) -> str:
    """Columns with nothing in them are left out."""
    rows = list(rows)
    if not rows:
        return ""
    columns = [name for name in rows[0] if any(row.get(name) is not None for row in rows)]

    def text(cell: object) -> str:
        return "" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else str(cell)

    lines = [columns, ["---"] * len(columns), *([text(row.get(name)) for name in columns] for row in rows)]
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def reduction_row(name: str, measured: Measured) -> Record:
    ours, one_job = measured["ours"], measured.get("one job")
    theirs = polygraphy_seconds(measured, ours)
    shows_fault = measured["floor"]["shows_fault"]
    return {
        "Case": name + " (the floor's run showed no fault)" * (not shows_fault),
        "bisect-trt": ours_cell(ours),
        "`--jobs 1`": ours_cell(one_job),
        **{f"`--mode {mode}`": reduction_cell(measured.get(mode)) for mode in MODES},
        "Ratio": ratio(theirs, ours["seconds"]),
        "Ratio, `--jobs 1`": one_job and ratio(polygraphy_seconds(measured, one_job), one_job["seconds"]),
    }


def with_means(rows: list[Record]) -> list[Record]:
    means = {name: mean([row[name] for row in rows]) for row in rows[:1] for name in row if "Ratio" in name}
    return [*rows, {"Case": "Geometric mean", **means}] if any(means.values()) else rows


def model_row(name: str, measured: Measured) -> Record:
    ours = measured["ours"]
    cure = ours["steps"].get("cure", 0)
    reproducer = ours | {"seconds": ours["seconds"] - cure}
    return reduction_row(name, measured | {"ours": reproducer}) | {"Then the cure": cure}


def healthy_row(name: str, measured: Measured) -> Record:
    ours, marked = measured["ours"], measured.get("run")
    return {
        "Case": name,
        "bisect-trt": ours["seconds"],
        "`polygraphy run`": marked and seconds_cell(marked),
        "Ratio": marked and f"{marked['seconds'] / ours['seconds']:.2f}",
    }


def steps_row(name: str, measured: Measured) -> Record:
    ours = measured["ours"]
    return {
        "Case": name,
        "Probes": ours["probes"],
        **{step: ours["steps"].get(step) for step in STEPS},
        "Total": ours["seconds"],
        "Floor": ours["floor"],
        "No worker busy": f"{1 - ours['engine_seconds'] / ours['seconds']:.0%}",
    }


def report(machine: str, stored: dict[str, Measured]) -> str:
    in_order = sorted(stored, key=lambda name: (not name.startswith("exact_"), len(name), name))
    cases = {name: at_our_pace(stored[name]) for name in in_order if "ours" in stored[name]}
    exact = [name for name in cases if name.startswith("exact_")]
    healthy = [name for name in cases if name not in exact and cases[name]["ours"]["verdict"] == "healthy"]
    models = [name for name in cases if name not in (*exact, *healthy)]
    repeats = (
        {"Case": name, "Mode": mode, "Stored": reduction_cell(measured[mode]), "Again": reduction_cell(again)}
        for name, measured in cases.items()
        for mode in MODES
        if (again := measured.get(f"{mode} again"))
    )
    sections = [
        f"{machine}. Times are in seconds. → gives the nodes left, and † a time from another run.\n",
        table("Graphs with exact arithmetic:", with_means([reduction_row(n, cases[n]) for n in exact])),
        table("Real models, up to the verified reproducer:", (model_row(n, cases[n]) for n in models)),
        table("A healthy model, with every tensor marked:", (healthy_row(n, cases[n]) for n in healthy)),
        table("Where bisect-trt's time goes:", (steps_row(*case) for case in cases.items())),
        table("Polygraphy's stored times, measured again:", repeats),
    ]
    return "\n".join(filter(None, sections))


if __name__ == "__main__":
    machines = json.loads(Path(*sys.argv[1:] or [STORE]).read_bytes())
    print(*(report(*machine) for machine in machines.items()), sep="\n", end="")
