"""The stages of result gain and replacement, and what they take from the rest of a study."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import xarray as xr

from jaxinterp.arithmetic import survey
from jaxinterp.arithmetic.accounts import gain
from jaxinterp.arithmetic.accounts.fits import Flags
from jaxinterp.arithmetic.accounts.replacement import Comparison, Replacer
from jaxinterp.arithmetic.accounts.rivals import Rivals
from jaxinterp.arithmetic.heuristics import truth_table
from jaxinterp.arithmetic.pipeline import TaskRun, stage
from jaxinterp.arithmetic.settings import HeuristicSettings


def held_out(run: TaskRun) -> Flags:
    """Flag the task's prompts that no fit sees: those that classification left out.

    A fit is never scored on its own prompts, so if it left out none, or all, some are drawn here.
    """
    flags = run.parent.held_out[run.task.rows]
    if flags.any() and not flags.all():
        return flags
    order = run.parent.rng(f"{run.task.name}/split").permutation(len(flags))
    return order < HeuristicSettings().held_out * len(flags)


def fits_every_neuron(run: TaskRun) -> bool:
    spec = run.model.spec
    return (spec.layers - run.first_late) * spec.neurons <= run.settings.accounts.max_neurons


def late_neurons(run: TaskRun) -> tuple[np.ndarray, np.ndarray]:
    """List the layer and the index of every late neuron."""
    width = run.model.spec.neurons
    return np.divmod(np.arange(run.first_late * width, run.model.spec.layers * width), width)


def map_neurons(run: TaskRun, layer: np.ndarray, index: np.ndarray) -> xr.Dataset:
    """Map any neurons over the task's prompts, as `run.mapped` does but without grades."""
    columns = {"place": np.full(len(layer), run.task.place), "layer": layer, "index": index}
    table = xr.Dataset(coords={name: ("neuron", values) for name, values in columns.items()})
    mapped = survey.map_neurons(run.model, run.task.tokens, table, run.task.rows, grade=False)
    return survey.for_task(mapped, run.task)


def gain_of(run: TaskRun, mapped: xr.Dataset) -> xr.Dataset:
    gains = gain.result_gain(mapped["activation"].values, run.grid, run.task.place, held_out(run))
    return gains.assign_coords({name: mapped[name].variable for name in ("layer", "index")})


def comparison(
    run: TaskRun, mapped: xr.Dataset, labelled: xr.Dataset, counts: Sequence[int]
) -> Comparison:
    """Fit the mapped neurons. Every checkpoint of a model is scored on the same prompts."""
    task, how, unseen = run.task, run.settings.accounts, held_out(run)
    rng = run.parent.rng(f"{task.name}/replacement")
    prompts = np.sort(rng.permutation(np.flatnonzero(unseen))[: how.prompts])
    reference = np.sort(rng.permutation(task.rows[~unseen])[: run.settings.circuit.reference])
    layer, index = mapped["layer"].values, mapped["index"].values
    rivals = Rivals(
        activation=mapped["activation"].values,
        layer=layer,
        grid=run.grid,
        held_out=unseen,
        match=labelled["match"].values,
        holds=labelled["holds"].values,
        catalogue=truth_table(run.rules, run.grid),
        period=how.period,
    )
    replacer = Replacer(run.model, task, layer, index, task.rows[prompts], reference)
    return Comparison(rivals, replacer, prompts, rivals.fits(prompts, counts, how.headline, rng))


@stage("result_gain", lambda run: [run.parent.mapped, run.settings.heuristics.held_out])
def result_gain(run: TaskRun, _: np.random.Generator) -> xr.Dataset:
    """Compute the top neurons' result gain, along `model`: trained and untrained."""
    maps = run.mapped, survey.for_task(run.parent.untrained, run.task)
    gains = xr.concat([gain_of(run, mapped) for mapped in maps], "model")
    return gains.assign_coords(model=["trained", "untrained"])


def replacement(run: TaskRun) -> xr.Dataset:
    """Replace all late layers at once."""
    return _replacements(run)[0]


def replacement_by_layer(run: TaskRun) -> xr.Dataset:
    """Replace one late layer at a time."""
    return _replacements(run)[1]


def _replacements(run: TaskRun) -> tuple[xr.Dataset, xr.Dataset]:
    """Replace every late neuron in a small model, and only the top ones in a large one.

    The two stages share their fits. They are stored apart, since earlier folders have the first.
    """
    how = run.settings.accounts

    @cache
    def fitted() -> Comparison:
        if fits_every_neuron(run):
            mapped = map_neurons(run, *late_neurons(run))
            return comparison(run, mapped, run.label(mapped), how.terms)
        return comparison(run, run.mapped, run.classified, how.terms)

    inputs: list[object] = [run.classified, how, run.settings.circuit.reference]
    return (
        run.stored("replacement", inputs, lambda _: fitted().at_once(sorted(how.terms))),
        run.stored("replacement_by_layer", inputs, lambda _: fitted().by_layer()),
    )
