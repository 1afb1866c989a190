"""The files that each kind of run writes, and the check that it replaces only its own.

A file is known by its opening, so folders need no record of what was written, and a file put in
the place of an earlier result is noticed. Folders that resume guard themselves, by their manifests.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jaxinterp.errors import InputError
from jaxinterp.files.output import write_atomic

_OPENING_BYTES = 1_000_000


@dataclass(frozen=True)
class Output:
    name: str  # or a pattern of names, as for glob
    opening: str  # a regular expression that the start of every release's file matches
    beside: str = "."  # what is always written first, for a file that anyone might have made

    def paths(self, out: Path) -> list[Path]:
        return sorted(out.glob(self.name)) if "*" in self.name else [out / self.name]

    def is_ours(self, out: Path, path: Path | None = None) -> bool:
        path = out / self.name if path is None else path
        if path.is_symlink() or not path.is_file() or not (out / self.beside).exists():
            return False
        with path.open("rb") as file:
            return re.match(self.opening.encode(), file.read(_OPENING_BYTES)) is not None


def _first_line(*words: str) -> str:
    """A CSV header or a line of JSON with all these names, in any order."""
    return "".join(rf"(?=.*\b{word}\b)" for word in words)


def _json(*keys: str) -> str:
    """An indented JSON object with a format version and all these keys."""
    return "(?s)" + "".join(rf'(?=\{{.*?\n +"{key}": )' for key in ("format_version", *keys))


_PNG = r"(?s).PNG.{,200}Matplotlib"
_GRADED = _first_line("prompt", "group", "expected", "output", "answer", "status", "correct")

SWEEP = (
    Output("sweep.csv", _first_line("mean", "effect", "standard_error", "nan_prompts")),
    Output("sweep.png", _PNG, beside="sweep.zarr"),
)
GRADED_SWEEP = (*SWEEP, Output("replies.csv", _first_line("prompt", "replies", "statuses")))
EVAL = (
    Output("prompts.csv", _GRADED),
    Output("prompts.jsonl", _GRADED),
    Output("groups.csv", _first_line("group", "accuracy", "n_correct", "n_unparseable")),
    Output("summary.json", _json("config", "groups", "n_unparseable")),
)
SERIES_STORE = (Output("series.json", "(?s)" + _first_line("model", "dtype", "analysis")),)
SERIES = (
    Output("series.csv", _first_line("step", "revision", "broken", "duplicate", "stale")),
    Output("series.png", _PNG, beside="series.json"),
)
REPORT = (
    Output("summary.json", _json("model"), beside="manifest.json"),
    Output("report.html", r"(?s).{,1000}<title>Arithmetic heuristics ", beside="manifest.json"),
)
_FIGURE_NAMES = (
    "1-prompt 2-heads 2-heads-earlier 2-mlps 2-attention 3 4 5-addition* 5-subtraction* "
    "5-multiplication* 5-division* 6 7 8 9-neurons 9-contribution 10a 10b 10c 11 15"
)
FIGURES = tuple(
    Output(f"figures/figure-{name}.png", _PNG, beside="manifest.json")
    for name in _FIGURE_NAMES.split()
)
VIEW_OPENING = r'<!doctype html>.*?<body>\s*<div class="ji-view '
EXPLAIN = (
    Output("graph.json", r'\{"format": "jaxinterp.graph"'),
    Output("graph.html", f"(?s){VIEW_OPENING}"),
)
TRAIN = (Output("training.json", _json("config", "started_from", "held_out_accuracy")),)


def save_over_own(path: str | os.PathLike[str], data: str | bytes, opening: str, kind: str) -> None:
    """Write what `kind`.save gives. Only an empty file or one with this opening is replaced."""
    path = Path(path)
    ours = Output(path.name, rf"(?s)\Z|{opening}")
    if os.path.lexists(path) and not ours.is_ours(path.parent):
        raise InputError(
            f"Saving would replace {path}, which {kind}.save did not write. Move it, or choose "
            "another name."
        )
    write_atomic(path, data)


def check_outputs(out: Path, outputs: Iterable[Output], reads: Iterable[Path | None] = ()) -> None:
    """Refuse to go on if an output would replace someone else's file, or one in `reads`."""
    inputs = [path for path in reads if path is not None and path.exists()]
    for output, path in [(each, path) for each in outputs for path in each.paths(out)]:
        if path.exists() and any(map(path.samefile, inputs)):
            cause = "this run reads it"
        elif os.path.lexists(path) and not output.is_ours(out, path):
            cause = "this command did not write it"
        else:
            continue
        raise InputError(
            f"The results would replace {path}, and {cause}. Move it, or choose another folder."
        )
