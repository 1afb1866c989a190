"""Keep a sweep's results so far in memory, and write them to the store if there is one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.experimental import multihost_utils
from jaxtyping import Bool, Float

from jaxinterp.errors import InputError
from jaxinterp.nn.network import Network
from jaxinterp.storage.nested import nested_store
from jaxinterp.storage.recheck import Arrays, require_unchanged, with_nudged_copies
from jaxinterp.storage.store import Progress, Store
from jaxinterp.sweeps.cells import Cells

CHECKED_CELLS = 8  # of each edit, when a store is opened


@dataclass(frozen=True)
class SweepOptions:
    """The arguments of `sweep` that do not change what is computed."""

    store: str | PathLike[str] | None = None
    shard: tuple[int, int] | None = None
    memory: int | str | None = None
    chunk: int | None = None
    progress: bool | None = None
    per_prompt: bool = True


@dataclass(frozen=True)
class _StorePart:
    """A store's cells from `first` on. It keeps no noise, which is pooled over the parts later."""

    store: "Store | _StorePart"
    first: int

    def write(self, cells: np.ndarray, prompts: slice, values: np.ndarray) -> None:
        self.store.write(cells + self.first, prompts, values)

    def write_baseline(self, prompts: slice, baseline: np.ndarray, noise: np.ndarray) -> None:
        self.store.write_baseline(prompts, baseline, np.full_like(noise, np.nan))


class Ledger:
    """The values [cell, prompt], the baseline and the noise, with flags for which are done.

    The first value written for an entry is the one that stays. A ledger covers the prompts from
    `first` on, and its methods take their indices among all prompts.
    """

    def __init__(
        self, progress: Progress, store: Store | _StorePart | None = None, first: int = 0
    ) -> None:
        self.progress, self._store, self.first = progress, store, first

    @classmethod
    def empty(cls, template: xr.DataArray, first: int = 0) -> "Ledger":
        """Make a ledger for a result like `template`, whose last axis counts prompts."""
        prompts = template.shape[-1]
        shape = template.size // prompts, prompts
        baseline, noise = np.full((2, prompts), np.nan, template.dtype)
        values, done = np.full(shape, np.nan, template.dtype), np.zeros(shape, bool)
        return cls(Progress(values, done, baseline, noise, np.zeros(prompts, bool)), None, first)

    @property
    def rows(self) -> np.ndarray:
        return self.first + np.arange(len(self.progress.baseline))

    @property
    def folder(self) -> Path | None:
        return self._store.path if isinstance(self._store, Store) else None

    def done(self, cells: np.ndarray, rows: np.ndarray) -> Bool[np.ndarray, " cell"]:
        return self.progress.done[np.ix_(cells, rows - self.first)].all(1)

    def values(self, cells: np.ndarray, rows: np.ndarray) -> Float[np.ndarray, "cell prompt"]:
        return self.progress.values[np.ix_(cells, rows - self.first)]

    def has_baseline(self, rows: np.ndarray) -> bool:
        return bool(self.progress.baseline_done[rows - self.first].all())

    def has_noise(self, rows: np.ndarray) -> bool:
        return not np.isnan(self.progress.noise[rows - self.first]).all()

    def baseline(self, rows: np.ndarray) -> Float[np.ndarray, " prompt"]:
        return self.progress.baseline[rows - self.first]

    def write(self, cells: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        now, entries = self.progress, np.ix_(cells, rows - self.first)
        with np.errstate(over="ignore"):
            now.values[entries] = np.where(now.done[entries], now.values[entries], values)
        now.done[entries] = True
        if self._store is not None and len(cells):
            for span, _ in _spans(rows - self.first):
                self._store.write(cells, span, now.values[cells, span])

    def write_baseline(self, rows: np.ndarray, baseline: np.ndarray, noise: np.ndarray) -> None:
        """Enter some prompts' baseline. A noise of NaN may be filled in by a later call."""
        now = self.progress
        for span, part in _spans(rows - self.first):
            now.enter_baseline(span, baseline[part], noise[part])
            if self._store is not None:
                self._store.write_baseline(span, now.baseline[span], now.noise[span])

    @contextlib.contextmanager
    def split(self, count: int) -> Iterator[list["Ledger"]]:
        """Ledgers for so many equal runs of its cells, which write into it and share its baseline.

        Each finds its own noise, and at the end this one gets their root mean square.
        """
        if count == 1:
            yield [self]
            return
        now, size, parts = self.progress, len(self.progress.values) // count, []
        for first in range(0, count * size, size):
            cells = slice(first, first + size)
            view = replace(
                now, values=now.values[cells], done=now.done[cells], noise=now.noise.copy()
            )
            store = None if self._store is None else _StorePart(self._store, first)
            parts.append(Ledger(view, store, self.first))
        yield parts
        noise = np.array([pooled(each) for each in np.stack([p.progress.noise for p in parts], 1)])
        known = now.baseline_done.copy()
        if known.any():
            self.write_baseline(self.rows[known], now.baseline[known], noise[known])

    def finish(self, attrs: Mapping[str, Any]) -> Progress:
        """Close the store, and give the results together with those of other shards."""
        return self._store.finish(attrs) if isinstance(self._store, Store) else self.progress


def pooled(noise: np.ndarray) -> float:
    """The root mean square of the prompts' noise, where it is known."""
    finite = noise[np.isfinite(noise)].astype(np.float64)
    return float(np.sqrt(np.square(finite).mean())) if len(finite) else float("nan")


def _spans(rows: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Each stretch of consecutive prompts, and where it lies in `rows`."""
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    for first, stop in itertools.pairwise(edges):
        yield slice(int(rows[first]), int(rows[first]) + stop - first), slice(first, stop)


@contextlib.contextmanager
def open_ledger(
    template: xr.DataArray,
    manifest: Callable[[], Mapping[str, Any]],
    network: Network,
    recompute: Callable[[Network, Progress, Ledger], None],
    path: str | PathLike[str] | None,
    shard: tuple[int, int] | None = None,
) -> Iterator[Ledger]:
    """A ledger that holds what the store at `path` does, once that is checked.

    `recompute(network, stored, empty)` computes the baseline and a few of the stored entries again,
    into an empty ledger. If they differ from the stored ones, the store is refused.
    """
    if path is None:
        path = nested_store(manifest, template)
    if path is None:
        yield Ledger.empty(template)
        return
    if not isinstance(path, str | PathLike) or not str(path):
        raise InputError(f"store={path!r} must be the path of a folder.")
    # Every host makes the manifest, since the weights' checksum is a computation that all join.
    settings, hosts = manifest(), network.mesh is not None and jax.process_count() > 1
    with contextlib.ExitStack() as stack:
        store, progress, failure = None, None, None
        if not hosts or jax.process_index() == 0:
            try:
                store = stack.enter_context(Store(path, settings, template, shard=shard))
                progress = store.read()
            except (InputError, OSError) as error:
                failure = error
        progress = progress or Ledger.empty(template).progress
        if hosts:
            # All hosts must skip the same tiles, or fail together.
            sent = failure is not None, [getattr(progress, f.name) for f in fields(progress)]
            failed, arrays = multihost_utils.broadcast_one_to_all(sent)
            if failed and failure is None:
                failure = InputError(f"Process 0 could not open the store {path}. See its message.")
            progress = Progress(*map(np.array, arrays))
        if failure is not None:
            raise failure

        def computed(network: Network) -> Progress:
            empty = Ledger.empty(template)
            empty.progress.noise[:] = 0  # which spares the runs that estimate it
            recompute(network, progress, empty)
            return empty.progress

        if progress.baseline_done.any():
            _check(path, progress, map(computed, with_nudged_copies(network, network.dtype_name)))
        yield Ledger(progress, store)


def cells_to_check(cells: Cells, stored: Progress) -> np.ndarray:
    """Choose stored cells of large and small effect in turn, spread over every axis."""
    with np.errstate(invalid="ignore"):
        effects = np.abs(stored.values - stored.baseline).reshape(len(cells), -1)
    order = np.argsort(np.fmax.reduce(effects, 1), kind="stable")
    is_computed = np.asarray(stored.done.reshape(len(cells), -1).any(1) & cells.live.any(1))
    order = order[is_computed[order]]
    labels = np.indices(cells.shape).reshape(-1, len(cells))[:, order]
    repeats = np.zeros(len(order))  # how many labels each cell shares with the chosen cells
    for turn in range(min(CHECKED_CELLS, len(order))):
        chosen = np.flatnonzero(repeats == repeats.min())[0 if turn % 2 else -1]
        repeats += (labels == labels[:, [chosen]]).sum(0)
        repeats[chosen] = np.inf
    return np.sort(order[np.isinf(repeats)])


def _check(path: str | PathLike[str], stored: Progress, runs: Iterator[Progress]) -> None:
    fresh = next(runs)
    entries, prompts = stored.done & fresh.done, stored.baseline_done & fresh.baseline_done

    def shared(progress: Progress) -> Arrays:
        return {"baseline": progress.baseline[prompts], "result": progress.values[entries]}

    require_unchanged(path, shared(stored), map(shared, itertools.chain([fresh], runs)))
