"""Moving the first release's results aside, so that a study can run afresh in their folder.

That release's method, edition 1, lacked controls that the verdicts need, so its stages are not
resumed. They go to `edition-1/` in three steps:

1. The manifest is copied, which marks `edition-1/` as the home of these results.
2. Each of the study's own files and Zarr groups is renamed into it.
3. The caller replaces the manifest. Until then the folder still counts as the first release's, so
   the run after a kill moves what is left.
"""

import os
from pathlib import Path

from jaxinterp.arithmetic.grid import DIGITS_AFTER
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.errors import InputError
from jaxinterp.files.output import prepare_folder, write_atomic
from jaxinterp.files.owned import FIGURES, REPORT, Output

ASIDE = "edition-1"
_TASK_STAGES = (
    "prompts patching circuit probes neurons neuron_circuit heuristics untrained "
    "heuristic_knockout prompt_knockout failures"
)
# The second release drew this figure too, when it finished a folder of the first.
_ACCURACY_FIGURE = Output("figures/accuracy.png", FIGURES[0].opening)


def set_aside(manifest: Path) -> None:
    """Move the results beside `manifest` into `edition-1/`. The caller holds the folder's lock."""
    folder, aside = manifest.parent, manifest.parent / ASIDE
    moves = {path: aside / path.relative_to(folder) for path in _results(folder)}
    copy = aside / manifest.name
    begun = copy.is_file() and copy.read_bytes() == manifest.read_bytes()
    taken = aside.is_file() or aside.is_symlink() or any(aside.glob("[!.]*"))
    if (taken and not begun) or any(map(os.path.lexists, moves.values())):
        raise InputError(
            f"{folder} holds results of the first release, which would be moved to {aside}, but "
            "that holds other files. Rename it, or choose another folder."
        )
    write_atomic(copy, manifest.read_bytes())
    for source, target in moves.items():
        prepare_folder(target.parent)
        try:
            source.rename(target)
        except OSError as error:
            raise InputError(
                f"Cannot move {source} to {target}: {error.strerror}. Move it yourself and run "
                "again, or choose another folder."
            ) from None


def _results(folder: Path) -> list[Path]:
    """List what the first release wrote. A user's files stay, even in `figures/` or `arrays/`."""
    stages = [f"{place}/{stage}" for place in DIGITS_AFTER for stage in _TASK_STAGES.split()]
    names = [f"{op}/{stage}" for op in OPERATORS.values() for stage in ("screen", "maps", *stages)]
    groups = [folder / "arrays" / f"{name}.zarr" for name in (*names, "dynamics")]
    stores = [folder / "checkpoints" / "final", *folder.glob("checkpoints/against-*")]
    outputs = [
        (out, path) for out in (*REPORT, *FIGURES, _ACCURACY_FIGURE) for path in out.paths(folder)
    ]
    return [
        *(path for output, path in outputs if output.is_ours(folder, path)),
        *(group for group in groups if group.is_dir()),
        *(store for store in stores if (store / "series.json").is_file()),
    ]
