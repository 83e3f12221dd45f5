"""What the command does with its flags: one call and one folder for each model, and the exit status."""

import glob
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console

from bisect_trt.api import run
from bisect_trt.batch import check_in_turn
from bisect_trt.errors import InputError
from bisect_trt.options import Options
from bisect_trt.parallel import in_background, outlasting_an_interrupt
from bisect_trt.report import layout
from bisect_trt.report.checklist import render_checklist
from bisect_trt.report.folder import check_folder, save_checklist, save_run
from bisect_trt.report.record import outcomes_json, result_json
from bisect_trt.report.templating import compile_templates
from bisect_trt.report.terminal import print_summary
from bisect_trt.result import Result
from bisect_trt.status import exit_status
from bisect_trt.streams import tell
from bisect_trt.tensors.paths import paths_named


@dataclass(frozen=True)
class Command:
    models: Sequence[Path]
    inputs: Sequence[Path]
    out: Path | None
    as_json: bool
    options: Options
    # While a result was being saved, which must not lose it. No further model is begun.
    _interrupted: threading.Event = field(default_factory=threading.Event)

    def execute(self, stdout: TextIO) -> int:
        if len(self.models) > 1 and len(self.inputs) not in (0, 1, len(self.models)):
            raise InputError(f"For {len(self.models)} models, give --inputs once for all, or once for each.")
        # Saving would otherwise do this once everything else has ended.
        in_background(compile_templates)
        return self._check_several(stdout) if len(self.models) > 1 else self._check_one(stdout)

    def _check_one(self, stdout: TextIO) -> int:
        folder = self.out or Path(f"bisect-{self.models[0].stem}")
        result = self._check(self.models[0], self.inputs, folder)
        if self.as_json:
            stdout.write(result_json(result))
        else:
            print_summary(result, folder, Console(file=stdout))
        return exit_status(result)

    def _check_several(self, stdout: TextIO) -> int:
        top = self.out or Path("bisect-models")
        check_folder(top, self._paths_read)
        labels = list(map(str, self.models))
        folders = [top / name for name in _folder_names(self.models)]
        checks = [
            partial(self._check, *each, folder) for each, folder in zip(self._pairs, folders, strict=True)
        ]
        outcomes = check_in_turn(list(zip(labels, checks, strict=True)), self.options)
        entries = list(zip(labels, outcomes, folders, strict=True))
        checklist = render_checklist(entries)
        stdout.write(outcomes_json(entries) if self.as_json else checklist)
        save_checklist(checklist, top)
        tell(f"The checklist is saved as {top / layout.CHECKLIST_FILE}")
        return exit_status(*outcomes)

    def _check(self, model: Path, inputs: Sequence[Path], folder: Path) -> Result:
        if self._interrupted.is_set():
            raise KeyboardInterrupt
        inputs = [_for_model(path, model) for path in inputs]
        files: dict[str, Any] = {name: _for_model(path, model) for name, path in self._files.items()}
        check_folder(folder, self._paths_read)
        options = replace(self.options, **files, resume=folder / layout.PROBES_FILE)
        result = run(model, inputs or None, options)
        # A folder that the user named is theirs to reuse.
        save = partial(save_run, result, folder, model, self._paths_read, keep_other=folder != self.out)
        if aside := outlasting_an_interrupt(in_background(save), self._interrupted.set):
            tell(f"{folder} held the result of another model, which is now in {aside}")
        return result

    @property
    def _pairs(self) -> list[tuple[Path, Sequence[Path]]]:
        """Each model with its inputs."""
        if len(self.models) > 1 and len(self.inputs) > 1:
            return [(model, [path]) for model, path in zip(self.models, self.inputs, strict=True)]
        return [(model, self.inputs) for model in self.models]

    @property
    def _files(self) -> dict[str, Path]:
        """The options that name a file for each model."""
        given = {name: getattr(self.options, name) for name in ("reference", "observed", "engine")}
        return {name: Path(path) for name, path in given.items() if path}

    @cached_property
    def _paths_read(self) -> list[Path]:
        """By the whole call, since one model's folder may hold what another model needs."""
        shared = self._files.values()
        sources = {_for_model(path, model) for model, inputs in self._pairs for path in (*inputs, *shared)}
        return [*self.models, *(path for source in sorted(sources) for path in paths_named(source))]


def _for_model(path: Path, model: Path) -> Path:
    """`{name}` stands for the model's, and what is not in the working folder may be beside the model."""
    readings = [path]
    # Where the path is a pattern, the model's own name and folder are not.
    for literal in str, glob.escape:
        named = Path(str(path).replace("{name}", literal(model.stem)))
        readings += [named, literal(str(model.parent)) / named]
    return next(filter(paths_named, readings), readings[1])


def _folder_names(models: Sequence[Path]) -> Iterator[str]:
    """The model's name. Where that is not enough, its folder's goes in front, and then its position."""
    stems = Counter(model.stem for model in models)
    names = [m.stem if stems[m.stem] == 1 else f"{m.absolute().parent.name}-{m.stem}" for m in models]
    are_distinct = len({name.casefold() for name in names}) == len(names)
    for number, name in enumerate(names, start=1):
        is_reserved = layout.is_subfolder(Path(name)) or layout.is_result_file(Path(name))
        yield name if are_distinct and name.strip(".") and not is_reserved else f"{number}-{name}"
