"""Claiming a folder of results. Sweeps, series, studies and dynamics all do it this way.

A job claims a folder with `with folder:`. That refuses a folder of other results, records the
manifest, and holds a lock on a file of the job's own. The system frees that lock when the process
ends, however it ends, so a job can tell whether it is alone. One that is removes what killed jobs
left behind.
"""

import contextlib
import json
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import filelock

from jaxinterp.errors import InputError
from jaxinterp.files.output import prepare_folder, remove_partials, write_atomic
from jaxinterp.storage.identity import PORTABLE_WEIGHTS

Shard = tuple[int, int]  # (i, n): the i-th of n shares of the work


class Manifest(NamedTuple):
    version: object  # of the format
    settings: Mapping[str, object]  # as JSON gives them


class ResultFolder:
    """A folder for the results of `settings`. A subclass says how the manifest is kept."""

    VERSION: ClassVar[int] = 1
    # How a refusal reads: the lead, and then each setting that differs.
    LEAD: ClassVar[str] = "other settings: "
    DIFFERENCE: ClassVar[str] = "{key} was {old} and is now {new}"

    def __init__(self, path: Path, settings: Mapping[str, object], shard: Shard | None) -> None:
        self.path, self.settings = path, settings
        self.job = "all" if shard is None else f"{shard[0]}of{shard[1]}"
        self._presence: filelock.BaseFileLock | None = None

    def read_manifest(self) -> Manifest | None:
        """None for a new folder. Refuses a folder that holds something else."""
        raise NotImplementedError

    def write_manifest(self) -> None:
        raise NotImplementedError

    def has_results(self) -> bool:
        return True

    def may_join(self, other: str) -> bool:
        """Whether this job may run beside another: only as two shares of one split."""
        return other != self.job and other.partition("of")[2] == self.job.partition("of")[2]

    def tidy(self) -> None:
        """Remove what only a running job needs. No other is running."""
        remove_partials(self.path)

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    def locked(self) -> filelock.BaseFileLock:
        """A lock to hold while changing files that several jobs write."""
        return filelock.FileLock(self.lock_file)

    def check(self, *, unknown: Collection[str] = (), in_use: bool = False) -> None:
        """Refuse a folder of other results. The `unknown` settings are not compared."""
        stored = self.read_manifest()
        if stored is None:
            return
        if stored.version not in range(1, self.VERSION + 1):
            raise InputError(
                f"{self.path} has format version {stored.version!r}, and this jaxinterp reads up "
                f"to {self.VERSION}. Upgrade jaxinterp, or choose another folder."
            )
        # A run that stopped before its first result, often on a mistake, has nothing to protect.
        if not in_use and not self.has_results():
            return
        differences, unknown = [], {*unknown, PORTABLE_WEIGHTS}
        portable = stored.settings.get(PORTABLE_WEIGHTS)  # earlier releases kept none
        if portable is not None and portable == self.settings.get(PORTABLE_WEIGHTS):
            unknown.add("weights")
        for key in {**self.settings, **stored.settings}:
            old, new = stored.settings.get(key), self.settings.get(key)
            if key not in unknown and old != new:
                key, old, new = _first_difference(key, old, new)
                differences.append(
                    self.DIFFERENCE.format(key=key, old=_brief(old), new=_brief(new))
                )
        if differences:
            raise InputError(
                f"{self.path} was made with {self.LEAD}{'; '.join(differences)}. It is unchanged. "
                "Use the same settings to resume it, or choose another folder."
            )

    def claim(self) -> None:
        self.check()  # refuses before anything is written
        prepare_folder(self.lock_file.parent)
        with self.locked():
            others = self.other_jobs()
            if not all(map(self.may_join, others)):
                raise InputError(
                    f"Another run is using {self.path}. Wait, or choose another folder. Jobs that "
                    "run at once must be different shards of one split."
                )
            self.check(in_use=bool(others))
            if not others:
                self.tidy()
            self.write_manifest()
            self._presence = hold(self.lock_file.with_name(f".job-{self.job}-{uuid.uuid4().hex}"))

    def release(self) -> None:
        presence, self._presence = self._presence, None
        if presence is None:
            return
        presence.release()
        # The results are safe, and what cannot be tidied now is tidied by the next job.
        with contextlib.suppress(OSError), self.locked():
            if not self.other_jobs():
                self.tidy()

    def __enter__(self) -> Self:
        self.claim()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.release()

    def other_jobs(self) -> list[str]:
        jobs = []
        for file in self.lock_file.parent.glob(".job-*-*"):
            if is_held(file):
                jobs.append(file.name.split("-")[1])
            else:
                file.unlink(missing_ok=True)
        return jobs


class JsonFolder(ResultFolder):
    """A folder whose manifest is a JSON file, and which may hold the user's own files too."""

    FORMAT: ClassVar[str | None] = None
    MANIFEST: ClassVar[str] = "manifest.json"
    OUTPUTS: ClassVar[tuple[str, ...]] = ()  # the files and folders that a run writes
    RESULTS: ClassVar[tuple[str, ...]] = ()  # patterns of the files that took time to compute

    def read_manifest(self) -> Manifest | None:
        path = self.path / self.MANIFEST
        # Listed first, since a job that is making the folder writes the manifest before them.
        outputs = [name for name in self.OUTPUTS if (self.path / name).exists()]
        if not path.exists():
            if outputs:
                raise InputError(
                    f"{self.path} holds something else's {outputs[0]}. Choose another folder."
                )
            return None
        try:
            found = json.loads(path.read_bytes())
        except ValueError:
            found = None
        if not isinstance(found, dict) or found.pop("format", None) != self.FORMAT:
            raise InputError(f"{path} belongs to something else. Choose another folder.")
        return Manifest(found.pop("format_version", None), found)

    def write_manifest(self) -> None:
        named = {} if self.FORMAT is None else {"format": self.FORMAT}
        manifest = {**named, "format_version": self.VERSION, **self.settings}
        write_atomic(self.path / self.MANIFEST, json.dumps(manifest, indent=2) + "\n")

    def has_results(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in self.RESULTS)

    def tidy(self) -> None:
        super().tidy()
        for name in self.OUTPUTS:
            remove_partials(self.path / name, below=True)


def check_shard(shard: object, store: object) -> Shard | None:
    """`shard=` as a tuple, or a refusal."""
    if shard is None:
        return None
    parts = tuple(shard) if isinstance(shard, tuple | list) else ()
    if [type(part) for part in parts] != [int, int] or not 0 <= parts[0] < parts[1]:
        raise InputError(f"shard={shard!r} must be (i, n), with i from 0 to n - 1.")
    if store is None:
        raise InputError("shard= needs store=, the folder that all the shards fill.")
    return parts[0], parts[1]


def hold(file: Path) -> filelock.BaseFileLock:
    """Lock a file until the lock is released or this process ends. Raises if it is held."""
    lock = filelock.FileLock(file, thread_local=False)
    lock.acquire(blocking=False)
    return lock


def is_held(file: Path) -> bool:
    try:
        hold(file).release()
    except filelock.Timeout:
        return True
    return False


def _first_difference(key: str, old: object, new: object) -> tuple[str, object, object]:
    """Go down into a list of tables, which is too long to show, to one value that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (was, now) in enumerate(zip(old, new, strict=True)):
            for name in was | now if isinstance(was, dict) and isinstance(now, dict) else ():
                if was.get(name) != now.get(name):
                    return f"{key}[{number}].{name}", was.get(name), now.get(name)
    return key, old, new


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
