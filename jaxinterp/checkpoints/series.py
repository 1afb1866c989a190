"""Run a function on each checkpoint in turn, fetching the next meanwhile."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import xarray as xr
from jax.typing import DTypeLike

from jaxinterp.checkpoints import fetching
from jaxinterp.checkpoints.combine import combine
from jaxinterp.checkpoints.fetching import Fetch
from jaxinterp.checkpoints.listing import Checkpoint, Steps, find
from jaxinterp.checkpoints.store import Outcome, SeriesFolder, elsewhere, stored_name
from jaxinterp.checkpoints.upgrade import upgrade
from jaxinterp.checkpoints.values import as_dataset
from jaxinterp.errors import InputError
from jaxinterp.files.owned import SERIES_STORE, check_outputs
from jaxinterp.loading import sources
from jaxinterp.loading.networks import check_dtype, load_tokenizer, read_network
from jaxinterp.model.api import Model
from jaxinterp.nn.sharding import make_mesh
from jaxinterp.storage.folders import Shard, check_shard
from jaxinterp.storage.identity import digest
from jaxinterp.storage.nested import keeping_sweeps
from jaxinterp.storage.recheck import Arrays, require_unchanged, with_nudged_copies


def run(
    model: str | os.PathLike[str],
    fn: Callable[[Model], Any],
    *,
    steps: Steps = None,
    store: str | os.PathLike[str] | None = None,
    shard: Shard | None = None,
    key: object = None,
    delete_downloads: bool = False,
    dtype: DTypeLike = "float32",
    mesh: Mapping[str, int] | None = None,
    progress: bool | None = None,
) -> Any:
    """Call a function on each checkpoint of a training run, and join the results along `step`.

    One model is in memory at a time, and the next checkpoint is fetched while this one is analysed.

    Args:
        model: A hub id, a folder with a subfolder for each checkpoint, or `"embedded"`.
        fn: A function that takes a `ji.Model`. It returns a number, a NamedArray, a DataArray, a
            dict of those values, or a Dataset.
        steps: The checkpoints to use, as in `ji.checkpoints.find`. By default, all.
        store: A folder that keeps each finished checkpoint, so that the same call resumes.
        shard: `(i, n)` computes every nth checkpoint, starting with number i, counted from 0. All
            shards need the same `store`.
        key: Any value that names the analysis in the store, in place of the code of `fn`. The store
            is then trusted without running `fn` again, so change the key when the analysis changes.
        delete_downloads: Whether to delete each download once it is loaded.
        dtype: The precision, as in `ji.load`.
        mesh: The devices to spread each model over, as in `ji.load`.
        progress: Whether to print a line for each checkpoint. By default, only on a terminal.

    Returns:
        A Dataset if `fn` returns a dict or a Dataset, and otherwise a DataArray. Its axes are
        `step` and the axes of what `fn` returns. `attrs["complete"]` is False while other shards
        have steps left, and those steps are NaN. These coordinates lie along `step`:

        - `stage` and `revision` identify the checkpoint.
        - `broken` says why the checkpoint failed to download or load, or is `""`. The values of a
          broken checkpoint are NaN, and the next run tries it again.
        - `duplicate` says which weight matrices equal those of another checkpoint in the series, or
          is `""`. The values are kept as computed.
        - `stale` is True if, on the hub, a single weight file lies beside indexed shards. The
          values come from the shards, and the single file is not downloaded.

        Each of the last three also gives a warning when it is set.

    Raises:
        InputError: If a step does not exist, if no checkpoint loads, or if `store` was made with
            another model, dtype or analysis. A refused store is left as it was.

    Example:
        >>> metric = ji.metrics.logit_diff(["46", "77"], ["75", "40"])
        >>> def score(model):
        ...     return ji.measure(model, ["12+34=", "50+27="], metric=metric)
        >>> result = ji.checkpoints.run("embedded", score, steps=[250, 6000])
        >>> result.dims
        ('step', 'prompt')
        >>> (result.sel(step=6000) > result.sel(step=250)).values.tolist()
        [True, True]

    Notes:
        - An error in `fn` stops the run.
        - Checkpoints of one shape share compiled code, so nothing compiles after the first. Build a
          jitted function outside `fn`, or it is a new function at each step.
        - Where the values of a dict disagree on a coordinate or on the length of an axis, each gets
          a copy named after its key. Two sweeps of different metrics under the keys `a` and `b`
          have `a_baseline` and `b_baseline`. Labelled axes, such as two choices of layers, are
          joined, with NaN in the gaps. A key that is also an axis, such as `head`, is refused.
        - Duplicates are found by value, so another file format or dtype does not hide one. Steps 0
          and 1 may be equal, as in every Pythia. A matrix that was frozen in training is flagged at
          every step.
        - Downloads stay in the hub's cache. With `delete_downloads=True` they go to a private
          folder, which holds two checkpoints at most. Files that were already in the cache are used
          and never deleted.
        - A store holds `result.zarr`, the result of the last run that ended, for
          `xarray.open_zarr`. Its folder `steps/` has a file for each finished or broken checkpoint.
          `series.json` has the format version (1), the model, the dtype and a hash of the analysis.
          The next run removes unfinished files that a kill left.
        - You may add steps to a stored series. A checkpoint is computed again if its weights,
          config or tokenizer have changed, if its adapter's base model or the run's shared
          tokenizer has changed, or if its saved result is damaged.
        - With a store, each `ji.sweep` and `ji.attribute` inside `fn` keeps its own store until the
          checkpoint is finished. So after a kill it resumes at the next cell.
        - A store identifies the analysis by the code of `fn` and the values that `fn` reads. `fn`
          also runs again on the latest stored checkpoint, and the store is refused if the result
          differs by more than rounding. Telling that takes up to 8 more runs.
        - You may copy or move a folder of checkpoints. Each checkpoint is then read once and
          compared by value, and its result is kept.
        - A store from the first release records the weights alone. Its results are kept, with one
          warning that the config and tokenizer could not be compared.
        - Each shard is a job on one host. Jobs that run at once must be different shards of the
          same n, and any other job is refused. If a shard dies, run it again, or run without
          `shard` to do all that is left. The store needs the same file system as a sweep's store.
    """
    series = Series(model, fn, dtype=dtype, mesh=mesh, progress=progress)
    with series.run(
        steps, store, shard, key, delete_downloads=delete_downloads, recheck=key is None
    ) as result:
        return result


class Series:
    """One analysis of one model's checkpoints. The arguments are those of `run`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        fn: Callable[[Model], Any],
        *,
        dtype: DTypeLike,
        mesh: Mapping[str, int] | None,
        progress: bool | None,
    ) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function of a model, not {fn!r}.")
        if jax.process_count() > 1:
            raise InputError("A series runs on one host. Start a job on each, with its own shard=.")
        self.model, self.fn = model, fn
        self.dtype, self.mesh = check_dtype(dtype), make_mesh(mesh)
        self.progress = sys.stderr.isatty() if progress is None else progress
        self.folder: SeriesFolder | None = None
        self.outcomes: dict[Checkpoint, Outcome | str] = {}  # a string says why it is broken
        self._tokenizers: dict[str, Any] = {}
        self._weights: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def run(
        self,
        steps: Steps,
        store: str | os.PathLike[str] | None,
        shard: Shard | None,
        key: object,
        *,
        delete_downloads: bool,
        recheck: bool = True,
    ) -> Iterator[Any]:
        """Give the result while the store is locked, so that more may be written beside it."""
        shard = check_shard(shard, store)
        checkpoints = find(self.model, steps=steps)
        with contextlib.ExitStack() as stack:
            if store is not None:
                name = stored_name(Path(store), checkpoints[0].model)
                if name != checkpoints[0].model:
                    checkpoints = [elsewhere(checkpoint) for checkpoint in checkpoints]
                analysis = digest(self.fn if key is None else key)
                settings = {"model": name, "dtype": self.dtype.name, "analysis": analysis}
                folder = SeriesFolder(Path(store), settings, shard)
                folder.check()
                check_outputs(folder.path, SERIES_STORE)
                self.folder = stack.enter_context(folder)
            this_shard = checkpoints if shard is None else checkpoints[shard[0] :: shard[1]]
            scratch = None
            if delete_downloads and sources.local_folder(self.model) is None:
                cache = self.folder.downloads if self.folder else None
                scratch = cache or stack.enter_context(fetching.private_cache())
            if self.folder is not None:
                if recheck:  # first, so that a refusal leaves the folder as it was
                    self._recheck(self.folder, scratch and scratch / self.folder.job)
                upgrade(self.folder, checkpoints)
            self._compute_all(this_shard, scratch)
            if self.folder is not None:
                # Shards finish one at a time, so the last of them sees the work of all.
                stack.enter_context(self.folder.locked())
                for checkpoint in set(checkpoints) - set(this_shard):
                    if (outcome := self.folder.from_other_shard(checkpoint)) is not None:
                        self.outcomes[checkpoint] = outcome
            yield self._join(checkpoints)

    def _recheck(self, folder: SeriesFolder, scratch: Path | None) -> None:
        """Refuse the store if `fn` no longer gives its latest result from the same files."""
        stored = [(c, kept) for c in find(self.model) if (kept := folder.read(c)) is not None]
        if not stored:
            return
        checkpoint, kept = max(reversed(stored), key=lambda pair: pair[1].is_of(pair[0]))
        fetch = Fetch(checkpoint, scratch)
        try:
            files, contents = fetch.future.result()
            if not kept.contents.agree(contents):
                return  # its files have changed, so it is computed again
            model = self._load(files)
        except (InputError, OSError):
            return  # there is nothing to compare with
        finally:
            fetch.discard()
        if self.progress:
            print(f"Checking the stored {checkpoint.revision}", file=sys.stderr, flush=True)
        models = with_nudged_copies(model, self.dtype.name)
        runs = (_arrays(as_dataset(self.fn(each))[0]) for each in models)
        require_unchanged(folder.path, _arrays(kept.values), runs)

    def _compute_all(self, checkpoints: list[Checkpoint], scratch: Path | None) -> None:
        for checkpoint in checkpoints:
            kept = self.folder.read(checkpoint) if self.folder else None
            if kept is not None and kept.is_of(checkpoint):
                self.outcomes[checkpoint] = kept
        todo = [checkpoint for checkpoint in checkpoints if checkpoint not in self.outcomes]
        with contextlib.closing(fetching.ahead(todo, scratch)) as fetches:
            for checkpoint, fetch in fetches:
                count = f"{len(self.outcomes) + 1} of {len(checkpoints)}"
                self.outcomes[checkpoint] = outcome = self._compute(checkpoint, fetch, count)
                if self.folder is not None:
                    self.folder.write(checkpoint, outcome)

    def _compute(self, checkpoint: Checkpoint, fetch: Fetch, count: str) -> Outcome | str:
        try:
            files, contents = fetch.future.result()
            stale = files.warning is not None
            kept = self.folder.read(checkpoint) if self.folder else None
            if kept is not None and kept.contents.agree(contents):  # the files are a copy
                version = checkpoint.version
                return dataclasses.replace(kept, contents=contents, stale=stale, copy=version)
            if self.progress:
                print(f"Checkpoint {count}: {checkpoint.revision}", file=sys.stderr, flush=True)
            model = self._load(files)
        except (InputError, OSError) as error:
            return str(error)
        finally:
            fetch.discard()
        with contextlib.ExitStack() as stack:
            if self.folder is not None:
                # Until its first result a store takes other settings, which start afresh.
                place = self.folder.sweeps(checkpoint) / digest(self.folder.settings)
                stack.enter_context(keeping_sweeps(place))
            values, single = as_dataset(self.fn(model))
        return Outcome(values, single, contents, stale, checkpoint.version)

    def _load(self, files: sources.Fetched) -> Model:
        if self._weights:  # a model in a reference cycle must go before the next one loads
            gc.collect()
        network = read_network(files, self.dtype, self.mesh)
        self._weights.update(enumerate(jax.tree.leaves(network)))
        # The name and the tokenizer are static, so a user's own jit needs them to stay the same.
        key = digest(fetching.tokenizer_bytes(files))
        if key not in self._tokenizers:
            self._tokenizers[key] = load_tokenizer(files.tokenizer)
        name, tokenizer = str(self.model), self._tokenizers[key]
        return Model(network, tokenizer, name=name, end_ids=files.end_ids, config=files.config)

    def _join(self, checkpoints: list[Checkpoint]) -> xr.DataArray | xr.Dataset:
        good = [outcome for outcome in self.outcomes.values() if isinstance(outcome, Outcome)]
        complete = len(self.outcomes) == len(checkpoints)
        if complete and not good:
            reason = self.outcomes[checkpoints[0]]
            raise InputError(f"No checkpoint of {self.model} loaded. {reason}")
        result = combine(checkpoints, self.outcomes).assign_attrs(complete=complete)
        single = next(iter(result.data_vars.values())) if not good or good[0].single else None
        if single is not None:  # a sweep has this attribute too
            single.attrs["complete"] = complete and single.attrs.get("complete", True)
        if self.folder is not None and good:
            self.folder.write_result(result)
        for flag, lead in (("broken", "Broken, with NaN results"), ("duplicate", "Duplicated")):
            pairs = zip(result["revision"].values, result[flag].values, strict=True)
            if lines := [f"{revision}: {text}" for revision, text in pairs if text]:
                if len(lines) > 5:
                    lines[5:] = [f"and {len(lines) - 5} more: see the coordinate {flag!r}"]
                warnings.warn("\n  ".join([f"{lead}:", *lines]), stacklevel=5)
        return result if single is None else single


def _arrays(values: xr.Dataset) -> Arrays:
    return {str(name): variable.values for name, variable in values.variables.items()}
