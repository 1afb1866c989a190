"""Run a function on each checkpoint in turn, fetching the next meanwhile."""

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
    """Call `fn(model)` at each checkpoint that `find` gives, and join the results along `step`.

    A number, NamedArray or DataArray gives a DataArray, and a dict of those or a Dataset gives a
    Dataset. Beside `stage` and `revision`, three coordinates flag checkpoints, each with a warning:

    - `broken`: why it did not load, or "". Its values are NaN, and a rerun tries it again.
    - `duplicate`: which of its weights equal those of another checkpoint in the series, or "".
    - `stale`: it has a single weight file beside an index of shards, so one of them is out of date.

    `store` is a folder that makes the run resumable, and gets the result as `result.zarr`. It
    knows the analysis by `fn`'s code and the values that it reads, and is refused unless `fn` still
    gives its latest stored result. With `key`, you vouch for the analysis and nothing is run again.
    `shard=(i, n)` computes the i-th of n shares of the steps, into a store that all share. Steps
    that other shards have yet to finish are NaN, and `attrs["complete"]` is then False.
    With `delete_downloads`, files not already in the hub cache are deleted once they are loaded.
    `progress` prints a line per checkpoint, by default only on a terminal.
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
                if self.folder is not None and isinstance(outcome, Outcome):
                    self.folder.write(checkpoint, outcome)
                elif self.folder is not None:
                    self.folder.write_broken(checkpoint, str(outcome))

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
        return Model(
            network,
            self._tokenizers[key],
            name=str(self.model),
            end_ids=files.end_ids,
            config=files.config,
        )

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
        for message in self._warnings(result):
            warnings.warn(message, stacklevel=5)
        return result if single is None else single

    def _warnings(self, result: xr.Dataset) -> Iterator[str]:
        for flag, lead in (("broken", "Broken, with NaN results"), ("duplicate", "Duplicated")):
            pairs = zip(result["revision"].values, result[flag].values, strict=True)
            if lines := [f"{revision}: {text}" for revision, text in pairs if text]:
                if len(lines) > 5:
                    lines[5:] = [f"and {len(lines) - 5} more: see the coordinate {flag!r}"]
                yield "\n  ".join([f"{lead}:", *lines])


def _arrays(values: xr.Dataset) -> Arrays:
    return {str(name): variable.values for name, variable in values.variables.items()}
