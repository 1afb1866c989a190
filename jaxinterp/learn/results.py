"""What was learned, with its held-out scores, and their files."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxinterp.errors import InputError
from jaxinterp.files import versioned
from jaxinterp.interventions.arrays import NamedArray, named, sizes
from jaxinterp.learn.runs import LearningRuns
from jaxinterp.learn.settings import Split
from jaxinterp.learn.trials import Targets, Trial
from jaxinterp.sweeps.problem import report_not_finite

VERSION = 1
INTERVENTIONS = ("learned", "shuffled", "random", "whole", "unedited")


def held_out_scores(
    runs: LearningRuns, split: Split, targets: Targets, whole: Trial, trials: Iterable[Trial]
) -> xr.DataArray:
    """Score `trials`, which are the learned one, the shuffled control and the random draws."""
    edits = [whole, None, *trials]
    everything, unedited, own, control, *draws = runs.scores([split.held_out], edits, targets, 0.05)
    values = np.stack([own, control, np.mean(draws, 0), everything, unedited])
    report_not_finite(values, True, targets.scorer.name)
    return _labelled_scores(values, split.held_out, targets.scorer.name)


@dataclass(frozen=True, eq=False, repr=False)
class Learned:
    scores: xr.DataArray  # (intervention, prompt), for the held-out prompts by their indices
    losses: Float[np.ndarray, " step"]

    @property
    def score(self) -> float:
        """The mean score of the learned intervention on the held-out prompts."""
        return float(self.scores.sel(intervention="learned").mean(skipna=False))

    @property
    def controls(self) -> dict[str, float]:
        """The mean held-out score of each control, by the control's name."""
        means = self.scores.mean("prompt", skipna=False)
        return {name: float(means.sel(intervention=name)) for name in INTERVENTIONS[1:]}

    def _described(self, what: str) -> str:
        means = {"learned": self.score, **self.controls}
        lines = (f"\n  {name:<9}{mean:8.3f}" for name, mean in means.items())
        count = self.scores.sizes["prompt"]
        return f"{what}. Mean {self.scores.name} on {count} held-out prompts:{''.join(lines)}"

    def _save(self, path: str | Path, own: dict[str, Any]) -> None:
        kind = type(self).__name__
        fields = {
            "format": _format(kind),
            "version": VERSION,
            **own,
            "metric": self.scores.name,
            "held_out": self.scores["prompt"].values.tolist(),
            "scores": dict(zip(INTERVENTIONS, self.scores.values.tolist(), strict=True)),
            "losses": self.losses.tolist(),
        }
        versioned.save(path, json.dumps(fields) + "\n", kind, VERSION, _format(kind))

    @classmethod
    def _load(cls, path: str | Path, own: Callable[[Any], tuple[Any, ...]]) -> Self:
        """`own` reads the fields that a subclass adds."""

        def build(fields: Any) -> Any:
            try:
                values = [fields["scores"][name] for name in INTERVENTIONS]
                scores = _labelled_scores(values, fields["held_out"], fields["metric"])
                return cls(scores, np.array(fields["losses"], np.float32), *own(fields))
            except (TypeError, ValueError, IndexError) as error:
                raise InputError(f"The file is damaged ({error!s:.200}). Save it again.") from None

        kind = cls.__name__
        return versioned.load(path, build, kind, _format(kind), VERSION, noun=kind.lower())


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Learned):
    """The directions that `ji.learn.subspace` learned, with their held-out scores.

    Attributes:
        directions: A NamedArray of orthonormal vectors, over `direction` and the site's last axis.
            Give it to `ji.patch` as `subspace=`.
        score: The interchange accuracy on the held-out prompts.
        controls: A dict with the same accuracy for "shuffled", "random", "whole" and "unedited".
        scores: An `xarray.DataArray` with the score of each held-out `prompt`. Its axis
            `intervention` holds "learned" and the four controls.
        losses: The training loss at each step.

    Example:
        >>> model = ji.load("embedded")
        >>> rng = np.random.default_rng(0)
        >>> a, b, c, d = rng.integers([30, 1, 30, 1], [70, 30, 70, 30], (64, 4)).T
        >>> sums = [f"{x}+{y}=" for x, y in zip(a, b)]
        >>> source = [f"{x}-{y}=" for x, y in zip(c, d)]
        >>> differences = [str(n) for n in a - b]
        >>> operator = ji.at("resid_pre", layer=0, position=2)
        >>> learned = ji.learn.subspace(
        ...     model, sums, operator, source=source, answers=differences, steps=2, batch_size=16
        ... )
        >>> learned.directions.named_shape
        {'direction': 1, 'embed': 96}
        >>> dict(learned.scores.sizes)
        {'intervention': 5, 'prompt': 16}
    """

    directions: NamedArray  # (direction, the site's last axis)

    def save(self, path: str | Path) -> None:
        """Write the directions and their scores to a JSON file, which has a format version.

        Args:
            path: The file to write. An earlier subspace is replaced, and any other file is refused.

        Example:
            >>> model = ji.load("embedded")
            >>> rng = np.random.default_rng(0)
            >>> a, b, c, d = rng.integers([30, 1, 30, 1], [70, 30, 70, 30], (64, 4)).T
            >>> sums = [f"{x}+{y}=" for x, y in zip(a, b)]
            >>> source = [f"{x}-{y}=" for x, y in zip(c, d)]
            >>> differences = [str(n) for n in a - b]
            >>> operator = ji.at("resid_pre", layer=0, position=2)
            >>> learned = ji.learn.subspace(
            ...     model, sums, operator, source=source, answers=differences,
            ...     steps=2, batch_size=16,
            ... )
            >>> learned.save("operator.json")
            >>> ji.learn.Subspace.load("operator.json").score == learned.score
            True
        """
        (axis,) = set(sizes(self.directions)) - {"direction"}
        rows = self.directions.unwrap("direction", axis).tolist()
        self._save(path, {"axis": axis, "directions": rows})

    @classmethod
    def load(cls, path: str | Path) -> Subspace:
        """Read a subspace from a file that `ji.learn.Subspace.save` wrote.

        Args:
            path: The JSON file.

        Returns:
            The `ji.learn.Subspace`, with its scores and losses.

        Example:
            >>> model = ji.load("embedded")
            >>> rng = np.random.default_rng(0)
            >>> a, b, c, d = rng.integers([30, 1, 30, 1], [70, 30, 70, 30], (64, 4)).T
            >>> sums = [f"{x}+{y}=" for x, y in zip(a, b)]
            >>> source = [f"{x}-{y}=" for x, y in zip(c, d)]
            >>> differences = [str(n) for n in a - b]
            >>> operator = ji.at("resid_pre", layer=0, position=2)
            >>> learned = ji.learn.subspace(
            ...     model, sums, operator, source=source, answers=differences,
            ...     steps=2, batch_size=16,
            ... )
            >>> learned.save("operator.json")
            >>> ji.learn.Subspace.load("operator.json").directions.named_shape
            {'direction': 1, 'embed': 96}
        """

        def own(fields: Any) -> tuple[NamedArray]:
            return (named(np.array(fields["directions"], np.float32), "direction", fields["axis"]),)

        return cls._load(path, own)

    def __repr__(self) -> str:
        return self._described(f"Subspace of rank {sizes(self.directions)['direction']}")


@dataclass(frozen=True, eq=False, repr=False)
class Mask(Learned):
    """The cells that `ji.learn.mask` chose, with their held-out scores.

    The chosen cells are the ones to edit, or with `keep=True` the ones to leave alone.

    Attributes:
        chosen: An `xarray.DataArray` of booleans, with the axes and coordinates of the cells.
        cells: The chosen cells as a list of dicts, such as `{"layer": 9, "head": 6}`.
        goal: Whether training was to "raise" or "lower" the metric.
        score: The mean of the metric on the held-out prompts.
        controls: A dict with the same mean for "shuffled", "random", "whole" and "unedited".
        scores: An `xarray.DataArray` with the metric of each held-out `prompt`. Its axis
            `intervention` holds "learned" and the four controls.
        losses: The training loss at each step.

    Example:
        >>> model = ji.load("embedded")
        >>> sums = [f"{a}+12=" for a in range(20, 84)]
        >>> metric = ji.metrics.log_prob([str(a + 12) for a in range(20, 84)])
        >>> ablation = ji.mean(ji.at("z"), reference=sums)
        >>> options = {"over": ("layer", "head"), "keep": True, "steps": 2, "batch_size": 16}
        >>> learned = ji.learn.mask(model, sums, ablation, metric=metric, **options)
        >>> learned.chosen.dims, learned.goal
        (('layer', 'head'), 'raise')
    """

    chosen: xr.DataArray  # booleans, with the axes and coordinates that a sweep has
    keep: bool
    goal: str  # whether the metric was to be raised or lowered

    @property
    def cells(self) -> list[dict[str, Any]]:
        """The chosen cells by their labels, such as `{"layer": 9, "head": 6}`."""
        axes = self._axes()
        return [
            {axis: axes[axis][i] for axis, i in zip(axes, place, strict=True)}
            for place in np.argwhere(self.chosen.values)
        ]

    def save(self, path: str | Path) -> None:
        """Write the mask and its scores to a JSON file, which has a format version.

        Args:
            path: The file to write. An earlier mask is replaced, and any other file is refused.

        Example:
            >>> model = ji.load("embedded")
            >>> sums = [f"{a}+12=" for a in range(20, 84)]
            >>> metric = ji.metrics.log_prob([str(a + 12) for a in range(20, 84)])
            >>> ablation = ji.mean(ji.at("z"), reference=sums)
            >>> options = {"over": ("layer", "head"), "keep": True, "steps": 2, "batch_size": 16}
            >>> learned = ji.learn.mask(model, sums, ablation, metric=metric, **options)
            >>> learned.save("heads.json")
            >>> ji.learn.Mask.load("heads.json").score == learned.score
            True
        """
        axes, chosen = list(self._axes().items()), np.flatnonzero(self.chosen.values).tolist()
        self._save(path, {"keep": self.keep, "goal": self.goal, "axes": axes, "chosen": chosen})

    @classmethod
    def load(cls, path: str | Path) -> Mask:
        """Read a mask from a file that `ji.learn.Mask.save` wrote.

        Args:
            path: The JSON file.

        Returns:
            The `ji.learn.Mask`, with its scores and losses.

        Example:
            >>> model = ji.load("embedded")
            >>> sums = [f"{a}+12=" for a in range(20, 84)]
            >>> metric = ji.metrics.log_prob([str(a + 12) for a in range(20, 84)])
            >>> ablation = ji.mean(ji.at("z"), reference=sums)
            >>> options = {"over": ("layer", "head"), "keep": True, "steps": 2, "batch_size": 16}
            >>> learned = ji.learn.mask(model, sums, ablation, metric=metric, **options)
            >>> learned.save("heads.json")
            >>> ji.learn.Mask.load("heads.json").cells == learned.cells
            True
        """

        def own(fields: Any) -> tuple[xr.DataArray, bool, str]:
            axes = dict(fields["axes"])
            flags = np.zeros([len(labels) for labels in axes.values()], bool)
            flags.flat[fields["chosen"]] = True
            return xr.DataArray(flags, axes, tuple(axes)), fields["keep"], fields["goal"]

        return cls._load(path, own)

    def __repr__(self) -> str:
        size = f"{int(self.chosen.sum()):,} of {self.chosen.size:,} cells"
        verb = "keeps" if self.keep else "edits"
        return self._described(f"Mask that {verb} {size} to {self.goal} the metric")

    def _axes(self) -> dict[str, list[Any]]:
        return {str(axis): self.chosen[axis].values.tolist() for axis in self.chosen.dims}


def _format(kind: str) -> str:
    return f"jaxinterp.{kind.lower()}"


def _labelled_scores(values: Any, prompts: Any, name: str) -> xr.DataArray:
    coords = {"intervention": list(INTERVENTIONS), "prompt": prompts}
    return xr.DataArray(np.asarray(values, np.float32), coords, tuple(coords), name)
