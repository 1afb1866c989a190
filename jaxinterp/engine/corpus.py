"""Record a corpus of any size to a store.

1. Refuse a selection or an edit whose meaning would depend on how the texts are batched.
2. Claim the folder, which refuses one of another model, selection or edits.
3. Read past the texts that it holds, and refuse it if their hash or its first values differ.
4. Record the other texts in pieces of bounded size, and add each piece to the store.
"""

import ctypes
import hashlib
import itertools
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxinterp.engine import streaming
from jaxinterp.engine.jobs import Job, open_job
from jaxinterp.engine.token_rows import Rows, TokenRecorder
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_named, sizes
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.selections import Selection, named_arrays
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.resolve.labelled import token_labels, without_labels
from jaxinterp.storage import recheck
from jaxinterp.storage.corpus import COORDINATES, CorpusFolder, CorpusProgress, StoredRecording
from jaxinterp.storage.identity import digest, weights_identity


def record_corpus(
    network: Network,
    codec: Codec,
    texts: Any,
    where: Selection,
    edits: Sequence[Edit],
    *,
    store: str | os.PathLike[str],
    truncate: bool | int,
    bos: bool | None,
) -> StoredRecording:
    """Do what `Model.record` does when it is given `store=`."""
    parts = streaming.parts(codec, texts, truncate, bos)
    if (first := next(parts, None)) is None:
        raise InputError("The texts have no tokens. Give some: an iterator can be read only once.")
    edits = [replace(edit, value=without_labels(edit.value, codec)) for edit in edits]
    _require_storable(network, where)
    identities = [_edit_identity(codec, first, edit) for edit in edits]

    def recorder_of(part: streaming.Part, network: Network = network) -> TokenRecorder:
        return TokenRecorder(network, codec, part, where, edits)

    labels = token_labels(codec, np.arange(network.spec.vocab)).tolist()
    settings = {
        **weights_identity(network),
        "dtype": network.dtype_name,
        "tokenizer": digest(repr(labels)),
        "selection": digest(where),
        "edits": identities,
        "sites": recorder_of(first).describe_sites(),
    }
    total = len(texts) if isinstance(texts, Sized) and not isinstance(texts, str) else None
    with (
        CorpusFolder(store, settings) as folder,
        open_job(network, "record", progress=None if total else False) as job,
    ):
        progress, texts_hash = folder.begin(labels), hashlib.sha256()
        unstored = _after_stored(folder, itertools.chain([first], parts), texts_hash)
        if progress.tokens:
            copies = recheck.with_nudged_copies(network, network.dtype_name)
            _recheck(job, folder, (recorder_of(first, copy) for copy in copies))
        for part in unstored:
            recorder = _fitting_recorder(folder, part, recorder_of)
            for rows in recorder.pieces(np.flatnonzero(part.numbers >= progress.texts)):
                values = recorder.record(job, rows, len(rows) / total if total else 0)
                texts_hash.update(_hashed_bytes(part, rows))
                next_text = int(part.numbers[rows[-1]]) + 1
                tokens = progress.tokens + len(values["prompt"])
                progress = CorpusProgress(next_text, tokens, texts_hash.hexdigest())
                folder.append(values, progress)
                del values  # or two pieces would be held while the next is recorded
                _return_freed_memory()
        if not progress.complete:
            folder.append({}, replace(progress, complete=True))
    return folder.lazy_values()


def _return_freed_memory() -> None:
    """Have glibc give back what XLA's threads have freed, which piles up over a long corpus."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _require_storable(network: Network, where: Selection) -> None:
    if jax.process_count() > 1:
        raise InputError("record(store=) runs on one host. Give each host its own texts and store.")
    for site in where.sites:
        layout = outline(network.spec).site(site)
        if layout.has_keys:
            raise InputError(
                f"{site!r} has a key_position axis, whose size differs between texts, so it cannot "
                "be stored by token. Record it without store=, or store 'q' and 'k'."
            )
        if taken := {site, *layout.features} & {*COORDINATES, "token", "text"}:
            raise InputError(f"A store has its own {min(taken)!r}. Rename that site or axis.")
    _require_alike_for_all(where, named_arrays(where))


def _require_alike_for_all(owner: Selection | Edit, arrays: Iterable[Any]) -> None:
    for array in filter(is_named, arrays):
        if axes := sizes(array).keys() & {"prompt", "position", "key_position"}:
            raise InputError(
                f"{owner!r:.200} has an array with a {min(axes)!r} axis, which cannot be lined up "
                "with texts that are read a few at a time. Give one that is the same for every "
                "token, or record without store=."
            )


def _edit_identity(codec: Codec, first: streaming.Part, edit: Edit) -> str:
    """Describe an edit for the manifest, or refuse one that is not the same for every text."""
    if edit.kind == "apply":
        raise InputError(
            f"{edit!r:.200} has a function that sees all prompts at once, and store= runs a few at "
            "a time. Use add, scale, project_out or patch, or record without store=."
        )
    values = edit.value.values() if isinstance(edit.value, dict) else [edit.value]
    _require_alike_for_all(edit, [*values, edit.weight, *named_arrays(edit.where)])
    others = b""
    if edit.given is not None:
        batch = codec.beside(first.batch, edit.given.item)
        if edit.kind == "patch" and len(batch) > 1:
            raise InputError(
                f"{edit!r:.200} has {len(batch)} source prompts, which cannot be paired with texts "
                "that are read a few at a time. Give one for all, or record without store=."
            )
        rows = np.arange(len(batch))
        others = _hashed_bytes(streaming.Part(batch, rows), rows)
    return f"{edit.kind} {digest([replace(edit, given=None), others])}"


def _hashed_bytes(part: streaming.Part, rows: Rows) -> bytes:
    """Spell out some texts' numbers, tokens and named positions, whatever their padding."""
    batch, lines = part.batch, []
    named = sorted((batch.names | batch.spans).items())
    for row in rows:
        places = [(name, (columns[row] - batch.width).tolist()) for name, columns in named]
        lines.append(f"{part.numbers[row]} {batch.ids(row)} {places}\n")
    return "".join(lines).encode()


def _after_stored(
    folder: CorpusFolder, parts: Iterator[streaming.Part], texts_hash: "hashlib._Hash"
) -> Iterator[streaming.Part]:
    """Hash the texts that the store should hold, and give the parts that have later ones."""
    progress, unfinished = folder.progress(), []
    for part in parts:
        is_stored = part.numbers < progress.texts
        texts_hash.update(_hashed_bytes(part, np.flatnonzero(is_stored)))
        if not is_stored.all():
            unfinished.append(part)
            break
    is_other = progress.texts and texts_hash.hexdigest() != progress.texts_hash
    if is_other or (progress.complete and unfinished):
        cause = "other texts, or another truncate= or bos=" if is_other else "fewer texts"
        raise InputError(
            f"{folder.path} was made from {cause}. It is unchanged. To resume it, give the same "
            f"texts from the first on ({progress.texts:,} are stored), or choose another folder."
        )
    return itertools.chain(unfinished, parts)


def _recheck(job: Job, folder: CorpusFolder, recorders: Iterator[TokenRecorder]) -> None:
    """Compute the first stored text again, with the model and then with nudged copies of it."""
    recorder = next(recorders)
    rows = np.flatnonzero(recorder.is_kept.any(1))[:1]
    stored = {site: folder.read(site, recorder.is_kept[rows].sum()) for site in recorder.origins}
    runs = (each.record(job, rows, 0) for each in itertools.chain([recorder], recorders))
    recheck.require_unchanged(folder.path, stored, runs)


def _fitting_recorder(
    folder: CorpusFolder,
    part: streaming.Part,
    recorder_of: Callable[[streaming.Part], TokenRecorder],
) -> TokenRecorder:
    """Check the selection and the edits against a later part, whose rows must fit the store."""
    try:
        recorder = recorder_of(part)
        if recorder.describe_sites() != folder.settings["sites"]:
            raise InputError("The selection has other layers or units here. Record them apart.")
    except InputError as error:
        raise InputError(f"Counting text {part.numbers[0]} as prompt 0: {error}") from None
    return recorder
