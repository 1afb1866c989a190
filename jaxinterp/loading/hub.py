"""One revision of a model on the Hugging Face Hub, with each failure put in plain words."""

import contextlib
import errno
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors

from jaxinterp.errors import InputError
from jaxinterp.files.output import replacing

TIMEOUT = 15  # seconds to wait for a listing before turning to the cache
WAITS = (0.5, 1.0, 2.0, 4.0)  # seconds before each new try, when the hub is busy
LONGEST_WAIT = 60  # seconds, whatever the hub asks for
CONFIGS = ("config.json", "adapter_config.json")  # a model has at least one
WEIGHTS = (".safetensors", ".bin")

Answer = TypeVar("Answer")


class Unavailable(InputError):
    """The hub could not be reached, or would not give access."""


class Revision:
    """Files come from the user's cache if they are there, and go to `scratch` if it is given."""

    def __init__(self, repo: str, revision: str | None, scratch: Path | None = None) -> None:
        self.repo, self.revision, self.scratch = repo, revision, scratch
        self.label = repo if revision is None else f"{repo} at {revision}"
        self.files: dict[str, int | None]
        try:
            with _explained(repo, revision):
                ask = partial(hf.HfApi().model_info, repo, revision=revision, files_metadata=True)
                info = _retried(partial(ask, timeout=TIMEOUT))
            self.version = str(info.sha)
            self.files = {file.rfilename: file.size for file in info.siblings or ()}
        except Unavailable:
            config = self._cached_config(revision)
            if config is None or not any(p.suffix in WEIGHTS for p in config.parent.iterdir()):
                raise
            if not constants.HF_HUB_OFFLINE:
                warnings.warn(f"The hub gave no {self.label}: using the cached copy.", stacklevel=2)
            self.version = config.parent.name
            self.files = {path.name: None for path in config.parent.iterdir() if path.is_file()}

    def fetch(self, names: list[str]) -> list[Path]:
        """The files, all in one folder."""
        cached = [self._cached(name, self.version) for name in names]
        if all(cached):
            return [path for path in cached if path is not None]
        with _explained(self.repo, self.revision):
            # By commit, so that a branch that moves meanwhile cannot mix two models.
            paths = [
                hf.hf_hub_download(self.repo, name, revision=self.version, cache_dir=self.scratch)
                for name in names
            ]
        return [Path(path) for path in paths]

    def remember(self) -> None:
        """Note in the cache which commit the revision names, for later use offline."""
        known = self._cached_config(self.revision)
        if self.scratch is None and (known is None or known.parent.name != self.version):
            # The library would ask the hub again, where the branch may have moved meanwhile.
            ref = _refs(self.repo) / (self.revision or "main")
            with _explained(self.repo, self.revision):
                ref.parent.mkdir(parents=True, exist_ok=True)
                with replacing(ref, _refs(self.repo).parent) as scratch:
                    scratch.write_text(self.version)

    def bytes_to_fetch(self, names: list[str]) -> int:
        total = 0
        for name in names:
            if self._cached(name, self.version) is None:
                if (size := self.files[name]) is None:
                    url = hf.hf_hub_url(self.repo, name, revision=self.version)
                    with _explained(self.repo, self.revision):
                        size = _retried(partial(hf.get_hf_file_metadata, url)).size
                total += size or 0
        return total

    def _cached_config(self, revision: str | None) -> Path | None:
        return next(filter(None, (self._cached(name, revision) for name in CONFIGS)), None)

    def _cached(self, name: str, revision: str | None) -> Path | None:
        path = hf.try_to_load_from_cache(self.repo, name, revision=revision)
        return Path(path) if isinstance(path, str) else None


def fetch_files(repo: str, revision: str | None, names: list[str]) -> Path | None:
    """The commit's folder, with those named files that it has, or None if it has none.

    Each is asked for by name, since listing a repository of dictionaries can take minutes.
    """
    folder, unreached = None, None
    with _explained(repo, revision):
        for name in names:
            try:
                path = Path(hf.hf_hub_download(repo, name, revision=revision))
                folder = path.parents[name.count("/")]
                if folder.name != revision:  # start again by commit, since a branch may move
                    return fetch_files(repo, folder.name, names)
            except errors.LocalEntryNotFoundError as error:  # offline, and not in the cache
                unreached = error
            except errors.EntryNotFoundError:
                continue
        if folder is None and unreached is not None:
            raise unreached.__cause__ or unreached  # which may say that access was refused
    return folder


def list_revisions(repo: str) -> dict[str, str]:
    """The commit of each branch and tag; those in the cache, if the hub is unavailable."""
    try:
        with _explained(repo, None):
            refs = _retried(partial(hf.HfApi().list_repo_refs, repo))
        return {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}
    except Unavailable:
        cached = {path.name: path.read_text() for path in _refs(repo).glob("*") if path.is_file()}
        if not cached.keys() - {"main"}:
            raise
        warnings.warn(f"The hub did not list {repo}: using the cached revisions.", stacklevel=2)
        return cached


def _refs(repo: str) -> Path:
    """The folder in which the hub's cache notes each branch's commit."""
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs")


def _retried(ask: Callable[[], Answer]) -> Answer:
    """Ask again while the hub is busy or hangs up. The library does so only for downloads."""
    for wait in WAITS:
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (408, 429, 500, 502, 503, 504):
                raise
            asked = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), LONGEST_WAIT) if asked.isdecimal() else wait)
        except Exception as error:
            # By name, since the HTTP client differs between versions of the library.
            if type(error).__name__ not in ("RemoteProtocolError", "ReadError"):
                raise
            time.sleep(wait)
    return ask()


@contextlib.contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise Unavailable(
            f"{repo} is gated. Ask for access on its page on the hub, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo!r} was not found: it is neither a folder nor a model on the hub. Check the "
            "spelling, or run `hf auth login` if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repo} has no revision {revision!r}. `ji.checkpoints.find` lists those that it has."
        ) from None
    except Exception as error:
        # The HTTP client, and so its errors' base class, differs between versions of the library.
        if not isinstance(error, OSError) and not type(error).__module__.startswith("http"):
            raise
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise InputError(
                f"Cannot save {repo}: {error}. Make room, or point HF_HUB_CACHE elsewhere."
            ) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise Unavailable(
                f"The hub refused access to {repo} (HTTP {status}). It may be gated, or barred by "
                "a proxy. Run `hf auth login`, or give a local folder."
            ) from None
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise Unavailable(
            f"The hub is unreachable, or dropped the download of {repo} ({cause}). Check the "
            "connection and HF_HUB_OFFLINE and try again, or give a local folder."
        ) from None
