"""The stages that the others build on, and what each one depends on.

A later stage is a function of a `TaskRun` in the module of its experiment, marked by `@stage`.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
import xarray as xr

from jaxinterp.arithmetic import components, localization, survey
from jaxinterp.arithmetic.classification import HeuristicScorer, warn_of_unused
from jaxinterp.arithmetic.experiment import Experiment
from jaxinterp.arithmetic.grid import PlaceTask, Tokens, make_grid, read_grid
from jaxinterp.arithmetic.heuristics import Heuristic, Rule, catalogue, other_catalogue, truth_table
from jaxinterp.arithmetic.layers import check_layers
from jaxinterp.arithmetic.settings import OPERATORS, PromptSettings, StudySettings
from jaxinterp.arithmetic.stages import Stages
from jaxinterp.errors import InputError
from jaxinterp.model.api import Model
from jaxinterp.storage.identity import digest, weights_digest

Compute = Callable[["TaskRun", np.random.Generator], xr.Dataset]


class Grids(dict[str, Tokens]):
    """Each operator's grid, tokenized when first asked for."""

    def __init__(self, settings: PromptSettings, tokenizer: object) -> None:
        self.settings, self.tokenizer = settings, tokenizer

    def __missing__(self, operator: str) -> Tokens:
        grid = make_grid(operator, self.settings)
        self[operator] = read_grid(grid, self.settings, self.tokenizer)
        return self[operator]

    def readable(self) -> list[Tokens]:
        """Tokenize the grids of all operators, studied or not, that the tokenizer can read."""
        grids = []
        for operator in OPERATORS:
            try:
                grids.append(self[operator])
            except InputError:
                continue
        return grids


class OperatorRun:
    """The stages that an operator's places share. Each is computed or read on first use."""

    def __init__(
        self,
        model: Model,
        grids: Grids,
        operator: str,
        settings: StudySettings,
        stages: Stages,
        custom: Iterable[Heuristic] = (),
    ) -> None:
        check_layers(model.spec)
        localization.check_first_late(settings.neurons, model.name, model.spec.layers)
        self.model, self.grids, self.settings, self.stages = model, grids, settings, stages
        self.tokens, self.name, self.custom = grids[operator], OPERATORS[operator], list(custom)
        ids = np.array([token for row in self.tokens.ids for token in row])
        weights = weights_digest(model.network)
        self.key = digest([weights, ids, settings.seed, settings.prompts, settings.edition])
        self._finished: dict[str, xr.Dataset] = {}

    def rng(self, name: str) -> np.random.Generator:
        """Seed a generator by the stage's name alone, so that a resumed run draws the same."""
        return np.random.default_rng([self.settings.seed, zlib.crc32(name.encode())])

    def stored(
        self, name: str, inputs: list[object], compute: Callable[[np.random.Generator], xr.Dataset]
    ) -> xr.Dataset:
        """Read or compute a stage. `inputs` holds the settings and stages that `compute` reads."""
        if name not in self._finished:
            parts = [one.attrs["key"] if isinstance(one, xr.Dataset) else one for one in inputs]
            key = digest([self.key, name, *parts])
            self._finished[name] = self.stages.get(name, key, lambda: compute(self.rng(name)))
        return self._finished[name]

    @cached_property
    def screened(self) -> xr.Dataset:
        return self.stored(
            f"{self.name}/screen",
            [],
            lambda rng: survey.screen(self.model, self.tokens, self.settings.prompts, rng),
        )

    @cached_property
    def places(self) -> list["TaskRun"]:
        return [TaskRun(self, task) for task in self.tokens.tasks(self.settings.places)]

    @cached_property
    def studied(self) -> list["TaskRun"]:
        return [run for run in self.places if not run.skipped]

    @property
    def skipped(self) -> str:
        """Say why the operator cannot be studied, or return an empty text."""
        if not len(self.tokens.grid):
            return "No problem has operands and a result within the config's limits."
        if self.screened.attrs["skipped"] or self.studied:
            return str(self.screened.attrs["skipped"])
        reasons = dict.fromkeys(run.skipped for run in self.places)
        return " ".join(reasons) or "No answer has any of the places that the config names."

    @cached_property
    def table(self) -> xr.Dataset:
        tops = {run.task.place: localization.top_neurons(run.ranking) for run in self.studied}
        return survey.neuron_table(tops)

    @cached_property
    def mapped(self) -> xr.Dataset:
        rows = np.arange(len(self.tokens.grid))
        return self.stored(
            f"{self.name}/maps",
            [run.ranking for run in self.studied],
            lambda _: survey.map_neurons(self.model, self.tokens, self.table, rows, grade=True),
        )

    @cached_property
    def held_out(self) -> np.ndarray:
        size = len(self.tokens.grid)
        order = self.rng(f"{self.name}/split").permutation(size)
        return order < self.settings.heuristics.held_out * size

    @cached_property
    def untrained(self) -> xr.Dataset:
        """Map the same neurons in an untrained model, whose weights are freed on return."""
        control, rows = self.model.randomized(self.settings.seed), np.arange(len(self.tokens.grid))
        return survey.map_neurons(control, self.tokens, self.table, rows, grade=False)


def stage(
    name: str, inputs: Callable[["TaskRun"], list[object]] = lambda _: []
) -> Callable[[Compute], Callable[["TaskRun"], xr.Dataset]]:
    """Turn `compute(run, rng)` into a function of the run alone, whose result is stored.

    `inputs` lists the settings and stages that `compute` reads. Stored stages are known by `name`
    and by that list, in its order.
    """
    return lambda compute: lambda run: run.stored(name, inputs(run), partial(compute, run))


def _scorer_inputs(mapped: xr.Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return mapped["activation"].values, mapped["logit"].values, mapped["answer"].values


class TaskRun:
    """The stages of one operator and place."""

    def __init__(self, parent: OperatorRun, task: PlaceTask) -> None:
        self.parent, self.task = parent, task
        self.model, self.settings = parent.model, parent.settings
        self.grid = task.grid[task.rows]  # the problems whose answer has this place

    def stored(
        self, name: str, inputs: list[object], compute: Callable[[np.random.Generator], xr.Dataset]
    ) -> xr.Dataset:
        return self.parent.stored(f"{self.parent.name}/{self.task.place}/{name}", inputs, compute)

    @cached_property
    def siblings(self) -> dict[str, PlaceTask]:
        """Make the task of this place for each operator, studied or not."""
        grids = self.parent.grids.readable()
        return {tokens.grid.operator: PlaceTask(tokens, self.task.place) for tokens in grids}

    @cached_property
    @stage("prompts")
    def chosen(self, rng: np.random.Generator) -> xr.Dataset:
        screened, how = self.parent.screened, self.settings.prompts
        siblings = list(self.siblings.values())
        return survey.choose_prompts(self.model, self.task, siblings, screened, how, rng)

    @property
    def skipped(self) -> str:
        return str(self.parent.screened.attrs["skipped"] or self.chosen.attrs["skipped"])

    @cached_property
    def experiment(self) -> Experiment:
        rng = self.parent.rng(f"{self.task.name}/reference")
        grids = self.parent.grids.readable()
        reference = self.task.reference(grids, self.settings.circuit.reference, rng)
        return Experiment(self.model, self.task, self.chosen, reference, self.siblings)

    @cached_property
    @stage(
        "patching", lambda run: [run.settings.circuit.mlp_prompts, run.settings.circuit.candidates]
    )
    def patched(self, _: np.random.Generator) -> xr.Dataset:
        return components.patch_components(self.experiment, self.settings.circuit)

    @cached_property
    @stage("circuit", lambda run: [run.patched, run.settings.circuit])
    def circuit(self, _: np.random.Generator) -> xr.Dataset:
        return components.find_circuit(self.experiment, self.patched, self.settings.circuit)

    @property
    def heads(self) -> np.ndarray:
        """List the circuit's heads as (layer, head) pairs, best first."""
        return self.circuit["ranked"].values[: self.circuit.attrs["size"]]

    @cached_property
    @stage("probes", lambda run: [run.settings.probes])
    def probed(self, rng: np.random.Generator) -> xr.Dataset:
        return localization.probe_result(self.model, self.task, self.settings.probes, rng)

    @cached_property
    def first_late(self) -> int:
        given = self.settings.neurons.first_late
        return int(self.probed.attrs["first_late"]) if given is None else given

    @cached_property
    @stage("neurons", lambda run: [run.first_late, run.settings.neurons])
    def ranking(self, _: np.random.Generator) -> xr.Dataset:
        return localization.rank_neurons(self.experiment, self.first_late, self.settings.neurons)

    @cached_property
    @stage("neuron_circuit", lambda run: [run.circuit, run.ranking])
    def thinned(self, rng: np.random.Generator) -> xr.Dataset:
        return localization.thin_circuit(self.experiment, self.heads, self.ranking, rng)

    @cached_property
    def mapped(self) -> xr.Dataset:
        return survey.for_task(self.parent.mapped, self.task)

    @cached_property
    def rules(self) -> list[Rule]:
        how = self.settings.heuristics
        rules = catalogue(self.grid, how, self.parent.custom)
        warn_of_unused(rules, self.grid, how, self.parent.custom)
        return rules

    @cached_property
    def scorer(self) -> HeuristicScorer:
        grid, how = self.grid, self.settings.heuristics
        return HeuristicScorer(
            grid,
            self.rules,
            how,
            signed=self.model.spec.gated,
            rng=self.parent.rng(f"{self.task.name}/ties"),
            rows=np.flatnonzero(~self.parent.held_out[self.task.rows]),
            compared=other_catalogue(grid, how, self.parent.custom),
        )

    def score(self, mapped: xr.Dataset, shuffle: np.random.Generator | None = None) -> xr.Dataset:
        """Score the mapped neurons on every heuristic, with `shuffle` as a control."""
        return self.scorer.score(*_scorer_inputs(mapped), shuffle=shuffle)[0]

    def label(self, mapped: xr.Dataset) -> xr.Dataset:
        """Score the mapped neurons, and keep the heuristics that match, with where each `holds`."""
        scored, rules = self.scorer.score(*_scorer_inputs(mapped))
        used = np.flatnonzero(scored["match"].values.any(0))
        holds = truth_table([rules[i] for i in used], self.grid)
        return scored.isel(heuristic=used).assign(holds=(("heuristic", "prompt"), holds))

    def _control(self, name: str, scored: xr.Dataset) -> dict[str, xr.DataArray]:
        """Keep whether each neuron of a control matches, in all and by rule and side."""
        return {name: scored["match"].any("heuristic"), f"{name}_by_rule": scored["classified"]}

    @property
    def _custom(self) -> list[tuple[str, bool, np.ndarray]]:
        """Describe the user's heuristics for a key. A function counts by what it does."""
        return [(r.name, r.direct, r.holds(self.grid)) for r in self.rules if r.kind == "custom"]

    @cached_property
    @stage("heuristics", lambda run: [run.parent.mapped, run.settings.heuristics, run._custom])
    def classified(self, rng: np.random.Generator) -> xr.Dataset:
        """Find the heuristics that the top neurons match, and where each holds (Figure 6)."""
        shuffled = self._control("shuffled", self.score(self.mapped, rng))
        testable = self.parent.held_out[self.task.rows] | (self.settings.heuristics.held_out == 0)
        result = self.label(self.mapped).assign(shuffled).assign(testable=("prompt", testable))
        where = {name: self.mapped[name].variable for name in ("layer", "index")}
        return result.assign_coords(where).assign_coords(self.grid.coords())

    @cached_property
    @stage("untrained", lambda run: [run.classified])
    def untrained(self, _: np.random.Generator) -> xr.Dataset:
        scored = self.score(survey.for_task(self.parent.untrained, self.task))
        return xr.Dataset(self._control("classified", scored))

    @property
    def matched(self) -> dict[str, xr.DataArray]:
        """Say which neurons match, as [rule, side, neuron], in the model and in its controls."""
        return {
            "classified": self.classified["classified"],
            "shuffled": self.classified["shuffled_by_rule"],
            "untrained": self.untrained["classified_by_rule"],
        }
