"""The phase test on a model and on an untrained one, and its headline figures.

It works on the first operand, whose stream depends on no later token: one vector a number.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

import jaxinterp as ji
from jaxinterp import lens
from jaxinterp.arithmetic import estimates, knockout, survey
from jaxinterp.arithmetic.claims import Claim
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate
from jaxinterp.arithmetic.grid import PlaceTask
from jaxinterp.arithmetic.phases import helix
from jaxinterp.arithmetic.phases.helix import TURNS, Helix
from jaxinterp.arithmetic.pipeline import TaskRun, stage
from jaxinterp.arithmetic.settings import PhaseSettings
from jaxinterp.model.api import Model

FITS = ("waves", "components")
_FIGURES = ("follows", "elsewhere", "untrained", *(f"{fit}_accuracy" for fit in FITS))

CLAIMS = {
    "phases": Claim(
        "Turning a wave of op1 turns that wave of the result",
        "share of the turn that it follows, averaged over the waves (1 if phases add)",
        "the result's other waves or an untrained model",
    )
}


@stage("phases", lambda run: [run.classified, run.settings.phases])
def phases(run: TaskRun, rng: np.random.Generator) -> xr.Dataset:
    if run.task.tokens.split:
        return _skipped("It needs numbers of one token, and this model writes their digits.")
    rows = run.task.rows[knockout.testable(run, rng)]
    rows = rows[np.isin(rows, run.task.aligned)][: run.settings.phases.prompts]
    return run_test(run.model, run.task, rows, run.settings.phases, run.settings.seed)


def _skipped(reason: str) -> xr.Dataset:
    return xr.Dataset(attrs={"skipped": reason})


def run_test(
    model: Model, task: PlaceTask, rows: np.ndarray, settings: PhaseSettings, seed: int
) -> xr.Dataset:
    """Run the phase test on some correctly answered rows. `seed` draws the untrained model."""
    test = _Test(model, task, rows, settings.layer)
    if settings.layer >= model.spec.layers:
        return _skipped(f"phases.layer is {settings.layer}, past the model's last layer.")
    if len(rows) < knockout.MIN_GROUP:
        return _skipped("Too few held-out prompts are answered correctly.")
    numbers, examples = _distinct(task.grid.op1, task.aligned)
    results, answered = _distinct(task.grid.result, task.rows)
    needed = 4 * (settings.waves + 1)  # twice the terms of a fit
    if min(len(numbers), len(results)) < needed:
        return _skipped(
            f"A fit of {settings.waves} waves needs {needed} operands and as many results, and "
            f"the grid has {len(numbers)} and {len(results)}. Lower phases.waves."
        )
    operand_of_row, ids = np.searchsorted(numbers, task.grid.op1[rows]), task.answers(answered)

    vectors = test.vectors(examples)
    periods = helix.strongest_periods(numbers, vectors, settings.waves)
    helices = [Helix.fit(numbers, vectors, periods[:n]) for n in range(len(periods) + 1)]
    fits = np.array([[h.vectors, helix.principal_fit(vectors, h.dimensions)] for h in helices])
    correct = [[test.correct((fit - vectors)[operand_of_row]) for fit in pair] for pair in fits]
    explained = 1 - ((fits - vectors) ** 2).mean(2).sum(2) / vectors.var(0).sum()

    def following(test: _Test, fit: Helix) -> Float[np.ndarray, "turned read prompt"]:
        logits = np.array([test.logits(shift[operand_of_row], ids) for shift in _shifts(fit)])
        return _following(results, periods, logits)

    trained = following(test, helices[-1])
    control = replace(test, model=model.randomized(seed))
    untrained = following(control, Helix.fit(numbers, control.vectors(examples), periods))
    turned = periods[helix.has_phase(periods)]
    return xr.Dataset(
        {
            "correct": (("waves", "fit", "prompt"), np.array(correct)),
            "explained": (("waves", "fit"), explained),
            "follows": (("model", "turned", "read", "prompt"), np.array([trained, untrained])),
        },
        coords={
            "waves": np.arange(len(helices)),
            "dimensions": ("waves", [fit.dimensions for fit in helices]),
            "fit": list(FITS),
            "model": ["trained", "untrained"],
            "period": periods,
            "turned": turned,
            "read": turned,
            **task.grid[rows].coords(),
        },
        attrs={"skipped": ""},
    )


def _distinct(numbers: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the numbers that some rows have, and a row for each."""
    values, first = np.unique(numbers[rows], return_index=True)
    return values, rows[first]


def _shifts(fit: Helix) -> Float[np.ndarray, "shift number embed"]:
    """List the shifts to add: none, and then each turn of each wave that has a phase."""
    waves = np.flatnonzero(helix.has_phase(fit.periods)).tolist()
    turns = [fit.turn(wave, angle) for wave in waves for angle in TURNS]
    return np.array([np.zeros_like(fit.vectors), *turns], np.float32)


def _following(
    results: np.ndarray, periods: np.ndarray, logits: Float[np.ndarray, "shift prompt result"]
) -> Float[np.ndarray, "turned read prompt"]:
    phased, before = helix.has_phase(periods), logits[0]
    turned = logits[1:].reshape(phased.sum(), len(TURNS), *before.shape)
    shares = [helix.following(results, periods, before, after)[phased] for after in turned]
    return np.reshape(shares, (phased.sum(), phased.sum(), len(before)))


@dataclass(frozen=True, eq=False)
class _Test:
    """The model's passes, with a shift added to the first operand's stream on each row."""

    model: Model
    task: PlaceTask
    rows: np.ndarray
    layer: int

    def vectors(self, rows: np.ndarray) -> Float[np.ndarray, "prompt embed"]:
        parts = []
        for block, real in survey.blocks(rows):
            recorded = self.model.record(self.task.prompts(block), self._where)
            parts.append(np.asarray(recorded.unwrap("prompt", "embed"), np.float64)[:real])
        return np.concatenate(parts)

    def correct(self, shift: np.ndarray) -> np.ndarray:
        best = lens.residual(self.model, self._final(shift), top=1, centred=False)
        return best["vocab"].values[:, 0] == self.task.answers(self.rows)

    def logits(self, shift: np.ndarray, ids: list[int]) -> Float[np.ndarray, "prompt result"]:
        return lens.residual(self.model, self._final(shift), tokens=ids, centred=False).values

    @property
    def _where(self) -> ji.Selection:
        return ji.at("resid_pre", layer=self.layer, position=self.task.positions["op1"])

    def _final(self, shift: np.ndarray) -> ji.NamedArray:
        edit = ji.add(self._where, ji.named(shift.astype(np.float32), "prompt", "embed"))
        last = ji.at("resid_post", layer=-1, position=-1)
        return self.model.record(self.task.prompts(self.rows), last, edit)


def by_wave(tested: xr.Dataset, rng: np.random.Generator) -> list[dict[str, Estimate]]:
    """Estimate `follows`, `elsewhere` and `untrained` for each turned wave, with paired draws."""
    follows = tested["follows"].values
    cells = {str(cell): follows[cell] for cell in np.ndindex(follows.shape[:3])}
    means = estimates.together(rng, cells)
    waves = range(tested.sizes["turned"])
    return [
        {
            "follows": means[str((0, wave, wave))],
            "elsewhere": estimates.average(
                abs(means[str((0, wave, other))]) for other in waves if other != wave
            ),
            "untrained": means[str((1, wave, wave))],
        }
        for wave in waves
    ]


def measure(run: TaskRun, rng: np.random.Generator) -> dict[str, Estimate]:
    tested, figures = phases(run), dict.fromkeys(_FIGURES, UNKNOWN)
    if not tested.attrs["skipped"]:
        waves = by_wave(tested, rng)
        for name in ("follows", "elsewhere", "untrained"):
            figures[name] = estimates.average(wave[name] for wave in waves)
        fullest = tested["correct"].isel(waves=-1)
        figures |= estimates.together(rng, {f"{f}_accuracy": fullest.sel(fit=f) for f in FITS})
    return {f"phases.{name}": estimate for name, estimate in figures.items()}


def details(run: TaskRun) -> dict[str, Any]:
    """Say why the test was skipped, or give its figures for each period."""
    tested = phases(run)
    if tested.attrs["skipped"]:
        return {"phases_skipped": tested.attrs["skipped"], "phases_by_period": []}
    waves = by_wave(tested, run.parent.rng(f"{run.task.name}/phases"))
    listed = [
        {"period": period, **{name: estimate.figures() for name, estimate in wave.items()}}
        for period, wave in zip(tested["turned"].values.tolist(), waves, strict=True)
    ]
    return {"phases_skipped": None, "phases_by_period": listed}


def claims(figures: dict[str, Estimate]) -> dict[str, dict[str, Any]]:
    if np.isnan(figures["phases.follows"].value):
        return {}  # skipped, which is not inconclusive
    controls = [figures["phases.untrained"], figures["phases.elsewhere"]]
    # A single wave has no others.
    known = [control for control in controls if not np.isnan(control.value)]
    return {"phases": estimates.judge(figures["phases.follows"], *known)}
