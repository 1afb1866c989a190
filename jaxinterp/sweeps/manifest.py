"""Describe a sweep by hashes, by which a store knows that a later call is the same sweep.

Stores hold this manifest, so it must never change. Each part lists what version 1 covered, and then
the later fields that are in use.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxinterp.engine.binding import BoundEdit
from jaxinterp.engine.scoring import Scorer
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Selection
from jaxinterp.storage.covered import covered, later_fields
from jaxinterp.storage.identity import digest, weights_identity
from jaxinterp.sweeps.problem import Problem


def manifest(problems: Sequence[Problem], method: str) -> dict[str, Any]:
    """Describe one problem, or those along an axis of edits, which differ only in their edit."""
    problem = problems[0]
    scorer, cells = problem.scorer, problem.cells
    given = [region.selection for region in cells.regions] if cells.given else []
    return {
        "method": method,
        **weights_identity(problem.network),
        "dtype": problem.network.dtype_name,
        "tokens": prompts_digest(scorer.batch),
        "edit": ", ".join(_edit(each.edit) for each in problems),
        "background": [_edit(bound) for bound in problem.background.edits],
        "metric": metric_digest(scorer),
        "over": f"{', '.join(cells.coords)} {digest([_selection(s) for s in given])}",
    }


def prompts_digest(batch: Batch) -> str:
    return digest(_tokens(batch))


def metric_digest(scorer: Scorer) -> str:
    readout = scorer.readout
    fn = None if readout.fn is None else readout.fn.fn
    answers = None if readout.targets is None else np.where(readout.weights, readout.targets, -1)
    later: list[object] = [_selection(each.region.selection) for each in scorer.activations]
    if readout.kind == "kl" and readout.weights is not None:
        later.append("all positions")
    return f"{scorer.name} {digest([fn, answers, *later])}"


def selection_digest(selection: Selection) -> str:
    return digest(_selection(selection))


def _tokens(batch: Batch) -> list[object]:
    # Columns count from the start of the longest prompt, however much padding lies before it.
    padding = batch.width - int(batch.lengths.max())
    names = sorted((name, (columns - padding).tolist()) for name, columns in batch.names.items())
    spans = {name: batch.spans[name] - padding for name in sorted(batch.spans)}
    later = later_fields(replace(batch, spans=spans))
    return [[batch.ids(row) for row in range(len(batch))], names, *later.items()]


def _edit(bound: BoundEdit) -> str:
    edit = bound.edit
    other = None if bound.other is None else _tokens(bound.other)
    fn = edit.given.item if edit.kind == "apply" and edit.given is not None else None
    first = [_selection(edit.where), edit.value, edit.subspace, other, fn]
    content = digest([*first, *later_fields(edit).items()])
    return f"{edit.kind} {'|'.join(edit.where.sites)} {content}"


def _selection(node: Selection) -> list[object]:
    fields: dict[str, Any] = covered(node)
    if "site" in fields:
        first = [fields["site"], sorted(fields["indices"].items()), fields["mask"]]
    elif "part" in fields:
        first = ["~", _selection(fields["part"])]
    else:
        first = [type(node).__name__, *map(_selection, fields["parts"])]
    return [*first, *later_fields(node).items()]
