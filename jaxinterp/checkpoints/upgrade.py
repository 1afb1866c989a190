"""Bring the steps of a series that the first release stored up to date, when it is opened.

That release recorded a checkpoint's weights but not its config or tokenizer, and it passed over an
adapter beside the weights. For each step that it stored:

1. If the checkpoint's files are untouched and hold no adapter, the step stays as it is.
2. If they were only copied or touched, the step gets today's record of them, with a warning.
3. Otherwise the step is removed, so that it is computed again.
"""

import dataclasses
import warnings

from jaxinterp.checkpoints.fetching import fetch_contents, tokenizer_files
from jaxinterp.checkpoints.listing import Checkpoint
from jaxinterp.checkpoints.store import Outcome, SeriesFolder
from jaxinterp.errors import InputError
from jaxinterp.loading import adapters, sources


def upgrade(folder: SeriesFolder, checkpoints: list[Checkpoint]) -> None:
    """Upgrade the stored steps of these checkpoints. Steps of later releases are left alone."""
    copied = []
    with folder.locked():  # shards may open the folder at once
        for checkpoint in checkpoints:
            stored = folder.read(checkpoint)
            if stored is None or stored.contents.description is not None:
                continue
            try:
                current = _brought_up_to_date(folder, checkpoint, stored)
            except (InputError, OSError):
                continue  # The series flags the checkpoint as broken, and a rerun tries again.
            if current is None:
                folder.step_file(checkpoint).unlink()
            elif current is not stored:
                folder.write(checkpoint, current)
                copied.append(checkpoint.revision)
    if copied:
        warnings.warn(
            f"The files of {len(copied)} checkpoint(s), from {copied[0]} on, were copied or "
            f"touched. Their weights are the same, so their results are kept, but {folder.path} "
            "has no record of their config and tokenizer. If you changed those, start again in "
            "another folder.",
            stacklevel=5,
        )


def _brought_up_to_date(
    folder: SeriesFolder, checkpoint: Checkpoint, stored: Outcome
) -> Outcome | None:
    """Give the outcome to keep for the checkpoint's present files, or None if there is none."""
    if sources.local_folder(checkpoint.model) is None:
        return stored if stored.is_of(checkpoint) else None  # a new commit is an edit, and no copy
    source = sources.open_source(checkpoint.model, checkpoint.revision)
    has_adapter = adapters.CONFIG_FILE in source.files
    if stored.is_of(checkpoint) and not has_adapter:
        return stored
    try:
        files, contents = fetch_contents(source)
    except (InputError, OSError):
        if has_adapter:  # left in place, the step would pass for the adapted model's
            return None
        raise
    stored_at = folder.step_file(checkpoint).stat().st_mtime
    if not stored.contents.agree(contents) or _was_edited_since(files, stored_at):
        return None
    stale = files.warning is not None
    return dataclasses.replace(stored, contents=contents, stale=stale, copy=checkpoint.version)


def _was_edited_since(files: sources.Fetched, time: float) -> bool:
    """Say whether the config or tokenizer is newer than `time`, beside weights that are not."""
    descriptions = [files.weights.paths[0].with_name("config.json"), *tokenizer_files(files)]
    described_at = max(path.stat().st_mtime for path in descriptions)
    weights_at = max(path.stat().st_mtime for path in files.weights.paths)
    return weights_at <= time < described_at
