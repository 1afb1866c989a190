"""Gives the tiles of all sweeps one shape, so that tests share their compiled code."""

from dataclasses import replace
from unittest import mock

from jaxinterp.sweeps.plan import Planner

SLOTS, CELLS = 64, 8


def tiles():
    """Within it the planner packs few cells to a tile, and filler takes the rest of that shape."""
    plan = Planner.plan

    def padded_plan(planner, *arguments, **options):
        if planner.problem.has_function:  # which must see no filler
            return plan(planner, *arguments, **options)
        planner.most_cells = min(planner.most_cells or CELLS, CELLS)
        planned = plan(planner, *arguments, **options)
        padded = [
            replace(t, n_slots=max(t.n_slots, SLOTS), most_cells=CELLS) for t in planned.tiles
        ]
        return replace(planned, tiles=padded)

    return mock.patch.object(Planner, "plan", padded_plan)
