"""Check all that a sweep is asked, and resolve it into a `Problem`, before any model is run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from jaxinterp.engine import costs
from jaxinterp.engine.binding import BoundEdit, BoundEdits, bind_all, resolve_values, select
from jaxinterp.engine.scoring import Scorer, bind_metric
from jaxinterp.errors import InputError
from jaxinterp.interventions.edits import Edit, NestedEdits, as_edits
from jaxinterp.interventions.prompts import PROMPT_ROW, as_prompts
from jaxinterp.metrics import MetricLike, as_metric
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import on_mesh
from jaxinterp.sweeps.cells import Cells
from jaxinterp.sweeps.changes import find_changes
from jaxinterp.sweeps.listing import labelled_axis, list_cells

# One edit, or an axis of them: {name: {label: edit}}.
Swept: TypeAlias = Edit | Mapping[str, Mapping[Any, Edit]]
EditAxis: TypeAlias = dict[str, list[Any]]  # its name and labels. It is empty for one edit.


@dataclass(frozen=True)
class Problem:
    """A sweep that is ready to run.

    Attributes:
        edit: The swept edit, as a whole. `cells` says which part of it each cell applies.
        background: The edits that apply first in every cell, and in the baseline.
        scorer: The metric, with the batch of prompts and their teacher-forced answers.
        parts: With several metrics, the problem of each. This one then computes them together.
    """

    network: Network
    edit: BoundEdit
    background: BoundEdits
    scorer: Scorer
    cells: Cells
    parts: tuple["Problem", ...] = ()

    @property
    def by_metric(self) -> tuple["Problem", ...]:
        return self.parts or (self,)

    @property
    def has_function(self) -> bool:
        """Whether an edit is a user's function, which sees whole prompts, one cell at a time."""
        return bool(self.edit.functions) or self.background.needs_full_batch

    @property
    def runs_all_columns(self) -> bool:
        """Whether every cell computes whole prompts, as a user's function or module needs."""
        return self.has_function or self.network.spec.wrapped is not None

    @property
    def tapped(self) -> set[str]:
        """The sites that any of its edits touches, or that its metric reads."""
        return {*self.edit.sites, *self.background.sites, *self.scorer.summed_sites}

    @property
    def rewritten(self) -> set[str]:
        """The points that an autoencoder changes after their own edits, under the background.

        Their unedited values hold that change already, so no pass can resume from them.
        """
        dictionaries, edited = self.network.spec.dictionaries, self.background.sites
        return {each.writes for each in dictionaries if each.name in edited and not each.transcodes}

    @property
    def template(self) -> xr.DataArray:
        """The result's axes, coordinates and dtype, which takes no memory."""
        blank = np.array(np.nan, wide(self.network.dtype))
        result = self.label(np.broadcast_to(blank, self.cells.live.shape))
        return result.drop_vars(PROMPT_ROW, errors="ignore")

    def label(self, values: np.ndarray, baseline: np.ndarray | None = None) -> xr.DataArray:
        """Give values [cell, prompt] their axes and coordinates."""
        dtype, prompts = wide(self.network.dtype), len(self.scorer.batch)
        coords: dict[str, Any] = {**self.cells.coords, **self.scorer.batch.coordinates}
        dims = (*self.cells.coords, "prompt")
        if baseline is not None:
            coords["baseline"] = "prompt", baseline.astype(dtype)
        values = values.astype(dtype, copy=False).reshape(*self.cells.shape, prompts)
        name = self.scorer.name
        result = xr.DataArray(values, coords, dims, name, {"metric": name})
        if baseline is not None:
            # Arithmetic drops the first of these, by which a plot knows the baseline to be stale.
            result.encoding["dtype"] = result["baseline"].encoding["dtype"] = dtype
        return result


def make_problem(
    model: Model,
    prompts: Any,
    edit: Edit,
    over: Any,
    metric: MetricLike,
    *more: Any,
    **options: Any,
) -> Problem:
    """Make the problem of a tool that takes one edit and no axis of them."""
    _, (problem,) = make_problems(model, prompts, _one_edit(edit), over, metric, *more, **options)
    return problem


def make_problems(
    model: Model,
    prompts: Any,
    edit: Swept,
    over: Any,
    metric: MetricLike | Scorer,
    background: NestedEdits = (),
    bos: bool | None = None,
    mesh: Mapping[str, int] | None = None,
    *,
    per_prompt: bool = True,
) -> tuple[EditAxis, list[Problem]]:
    """Make a problem for each edit. They have the same cells, prompts, metric and background."""
    coder, network = codec(model), on_mesh(model.network, mesh)
    axis, edits = _edit_axis(edit)
    prompts = as_prompts(prompts, bos)
    if isinstance(metric, Scorer):
        scorer = metric
    else:
        scorer = bind_metric(network, coder, prompts, coder.batch(prompts), as_metric(metric))
    selected = [select(network, scorer.batch, each) for each in edits]
    listed = [list_cells(each, over, may_be_one=bool(axis)) for each in selected]
    _require_same_cells(axis, listed)
    advice = "Sweep fewer prompts, pass per_prompt=False, or narrow the selection."
    n_bytes = (
        (8 if per_prompt else 2) * sum(map(len, listed)) * len(prompts) * len(scorer.by_metric)
    )
    costs.require_room(n_bytes, "The result", advice, on_device=False)
    fixed, problems = bind_all(network, coder, scorer.batch, as_edits(background)), []
    for each, cells in zip(selected, listed, strict=True):
        # Tokens are paired for the cells, and not for the edit as a whole, which is never applied.
        tokens = {site: cells.tokens_by_anchor(site) for site in each.sites}
        bound = resolve_values(
            each, coder, cells.regions, tokens, prompt_only=cells.sweeps("position")
        )
        parts = [
            Problem(network, bound, fixed, part, find_changes(cells, bound, fixed, part))
            for part in scorer.by_metric
        ]
        problems.append(_of_all_metrics(scorer, parts) if scorer.parts else parts[0])
    return axis, problems


def _of_all_metrics(scorer: Scorer, parts: Sequence[Problem]) -> Problem:
    """Make the problem that computes each cell from where the first of its metrics needs it."""
    cells = replace(
        parts[0].cells,
        entry=np.min([part.cells.entry for part in parts], 0),
        start=np.min([part.cells.start for part in parts], 0),
        live=np.any([part.cells.live for part in parts], 0),
    )
    return replace(parts[0], scorer=scorer, cells=cells, parts=tuple(parts))


def joined(axis: EditAxis, problems: Sequence[Problem]) -> Problem:
    """Join the problems' cells, edit by edit, into one problem that only labels the result."""
    if not axis:
        return problems[0]
    cells = replace(
        problems[0].cells,
        coords=axis | problems[0].cells.coords,
        live=np.concatenate([problem.cells.live for problem in problems]),
        measured=np.concatenate([problem.cells.measured for problem in problems]),
    )
    by_metric = zip(*(problem.parts for problem in problems), strict=True)
    return replace(problems[0], cells=cells, parts=tuple(joined(axis, each) for each in by_metric))


def by_edit(cells: np.ndarray, problems: Sequence[Problem]) -> list[np.ndarray]:
    """Split some cells of the `joined` problem into those of each problem."""
    edits, within_edit = np.divmod(cells, len(problems[0].cells))
    return [within_edit[edits == number] for number in range(len(problems))]


def _edit_axis(edit: Swept) -> tuple[EditAxis, list[Edit]]:
    if not isinstance(edit, Mapping):
        return {}, [_one_edit(edit)]
    name, edits = labelled_axis(edit, "edits", '{"strength": {1: weak, 4: strong}}')
    return {name: list(edits)}, [_one_edit(each) for each in edits.values()]


def _one_edit(edit: object) -> Edit:
    if not isinstance(edit, Edit):
        raise InputError(
            f"A sweep takes one edit, such as zero(at(...)), but got {edit!r:.80}. "
            "Edits to hold fixed go in background=."
        )
    return edit


def _require_same_cells(axis: EditAxis, listed: Sequence[Cells]) -> None:
    for name, labels in axis.items():
        first = listed[0]
        if name in first.coords:
            raise InputError(f"{name!r} names the axis of edits and one of over=. Rename one.")
        for label, cells in zip(labels, listed, strict=True):
            for other in first.coords:
                if not cells.same_along(first, other):
                    raise InputError(
                        f"The edits {labels[0]!r} and {label!r} have different cells along "
                        f"{other!r}. Select the same in both, or sweep them apart."
                    )


def report_not_finite(values: np.ndarray, measured: np.ndarray | bool, name: str) -> None:
    count = int((~np.isfinite(values) & measured).sum())
    if count:
        warnings.warn(
            f"{name} is NaN or infinite in {count:,} of {values.size:,} entries. They are kept as "
            "they are, and xarray's mean skips NaN unless you pass skipna=False.",
            RuntimeWarning,
            stacklevel=3,
        )
