"""Fetch checkpoints one ahead of their use, and hash what is in them."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from jaxinterp.checkpoints.listing import Checkpoint
from jaxinterp.files.output import prepare_folder
from jaxinterp.loading import sources
from jaxinterp.loading.weights import WeightFiles
from jaxinterp.storage.folders import hold, is_held
from jaxinterp.storage.identity import digest, portable_spec


@dataclass(frozen=True)
class CheckpointDigests:
    """Digests of a checkpoint's values, which do not depend on its files' format, place or age."""

    matrices: dict[str, str]  # one for each
    vectors: str  # one for all gains and biases
    description: str | None = None  # of the architecture and the tokenizer, where it was kept
    portable: str | None = None  # the same of `portable_spec`, which earlier releases lacked
    borrowed: str = ""  # `borrowed_version` when it was read, which `agree` passes over

    def agree(self, other: "CheckpointDigests") -> bool:
        """Whether all that is known of both is the same."""
        known = self.description is not None and other.description is not None
        same_portable = self.portable is not None and self.portable == other.portable
        if known and self.description != other.description and not same_portable:
            return False
        return (self.matrices, self.vectors) == (other.matrices, other.vectors)


def fetch_contents(source: sources.Source) -> tuple[sources.Fetched, CheckpointDigests]:
    borrowed, files = borrowed_version(source), sources.fetch(source)
    tensors = WeightFiles(files.spec, files.weights, files.label).tensors
    digests = {name: tensors[name].digest() for name in sorted(tensors)}
    matrices = {name: d for name, d in digests.items() if len(tensors[name].shape) == 2}
    vectors = "".join(d for name, d in digests.items() if name not in matrices)
    tokenizer = tokenizer_bytes(files)
    description, portable = (
        digest([spec, files.end_ids, tokenizer]) for spec in (files.spec, portable_spec(files.spec))
    )
    return files, CheckpointDigests(matrices, digest(vectors), description, portable, borrowed)


def borrowed_version(source: sources.Source) -> str:
    """A hash of what it takes from elsewhere: an adapter's base, or the run's tokenizer. Or ""."""
    plan = sources.plan(source)
    has_tokenizer = plan.tokenizer is None or source.files.keys() & sources.VOCABULARIES
    if plan.base is source and has_tokenizer:
        return ""
    return digest([plan.base.version, tokenizer_bytes(plan)])


def tokenizer_bytes(files: sources.Fetched | sources.LoadPlan) -> list[bytes]:
    return [path.read_bytes() for path in tokenizer_files(files)]


def tokenizer_files(files: sources.Fetched | sources.LoadPlan) -> list[Path]:
    paths = sorted(files.tokenizer.iterdir()) if files.tokenizer else []
    return [path for path in paths if path.name in sources.TOKENIZER_FILES]


class Fetch:
    """Downloads one checkpoint and hashes its values, in a thread that Ctrl-C need not wait for."""

    def __init__(self, checkpoint: Checkpoint, scratch: Path | None) -> None:
        self.future: Future[tuple[sources.Fetched, CheckpointDigests]] = Future()
        self.folder = None if scratch is None else scratch / digest(checkpoint.revision)
        threading.Thread(target=self._work, args=(checkpoint,), daemon=True).start()

    def discard(self) -> None:
        """Delete what was downloaded to scratch, as soon as the download has ended."""
        if (folder := self.folder) is not None:
            self.future.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))

    def _work(self, checkpoint: Checkpoint) -> None:
        try:
            source = sources.open_source(checkpoint.model, checkpoint.revision, self.folder)
            self.future.set_result(fetch_contents(source))
        except BaseException as error:
            self.future.set_exception(error)


def ahead(
    todo: list[Checkpoint], scratch: Path | None
) -> Generator[tuple[Checkpoint, Fetch], None, None]:
    """Each checkpoint, once it is fetched and the fetch of the next has begun."""
    if not todo:
        return
    coming = Fetch(todo[0], scratch)
    try:
        for i, checkpoint in enumerate(todo, 1):
            current = coming
            current.future.exception()  # waits
            if i < len(todo):
                coming = Fetch(todo[i], scratch)
            yield checkpoint, current
    finally:
        coming.discard()


@contextlib.contextmanager
def private_cache() -> Iterator[Path]:
    """A hub cache to delete from. Files in the user's are shared between revisions."""
    cache = prepare_folder(constants.HF_HUB_CACHE)
    for mark in cache.glob(".jaxinterp-*/.job"):
        with contextlib.suppress(OSError):  # it may be another user's
            if not is_held(mark):  # its run was killed
                shutil.rmtree(mark.parent)
    folder = Path(tempfile.mkdtemp(prefix=".jaxinterp-", dir=cache))
    presence = hold(folder / ".job")
    try:
        yield folder
    finally:
        presence.release()
        shutil.rmtree(folder, ignore_errors=True)
