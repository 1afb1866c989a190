"""Where a model's files are, a folder or the hub, and which of them to read."""

import hashlib
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from jaxinterp.errors import InputError, suggest
from jaxinterp.files import bundled
from jaxinterp.loading import adapters, fp8
from jaxinterp.loading.config import Config, read_json
from jaxinterp.loading.families import make_spec, text_config
from jaxinterp.loading.steps import Step, order_steps
from jaxinterp.loading.weights import Stored, hold_same_weights
from jaxinterp.nn.spec import Spec

Name = str | os.PathLike[str]
SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
INDEXES = tuple(f"{name}.index.json" for name in SINGLE_FILES)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


class Source(Protocol):
    label: str
    version: str  # changes whenever the files do
    files: dict[str, int | None]  # sizes, where known

    def fetch(self, names: list[str]) -> list[Path]: ...
    def remember(self) -> None: ...
    def bytes_to_fetch(self, names: list[str]) -> int: ...


class Folder:
    def __init__(self, path: Path, run: Path | None = None) -> None:
        """`run` is the folder of the training run, if this is one of its checkpoints."""
        self.path, self.run, self.label = path, run, str(path)
        stats = {file.name: file.stat() for file in sorted(path.iterdir()) if file.is_file()}
        self.files: dict[str, int | None] = {name: stat.st_size for name, stat in stats.items()}
        marks = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        self.version = hashlib.sha1(repr(marks).encode()).hexdigest()

    def fetch(self, names: list[str]) -> list[Path]:
        return [self.path / name for name in names]

    def remember(self) -> None:
        """A folder is always at hand."""

    def bytes_to_fetch(self, names: list[str]) -> int:
        return 0


@dataclass(frozen=True)
class LoadPlan:
    """What a source's small files say: all that can be known before a weight is fetched."""

    base: Source  # which holds the full weights: another source, for an adapter alone
    config: dict[str, Any]  # its config.json, or the text model's part of it
    spec: Spec  # of `base`, until an adapter is fetched and changes it
    shards: list[str]  # of `base`
    warning: str | None
    adapter: tuple[adapters.AdapterSettings, str] | None  # with the name of its weight file
    tokenizer: Path | None
    end_ids: tuple[int, ...]  # the tokens that its configs name as ending a text


@dataclass(frozen=True)
class Fetched(LoadPlan):
    """A checkpoint whose files are all on this machine."""

    label: str
    weights: Stored


def local_folder(name: Name) -> Path | None:
    """The folder that `name` means, or None for a hub id."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise InputError(f"A model is named by a hub id or a folder, not by {name!r}.")
    if name == "embedded":
        return bundled.folder("models") / "embedded"
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise InputError(f"{path} is a file. Give the folder that holds config.json.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"The model folder {path} was not found. Check the path.")
    return None


def folder_steps(folder: Path) -> list[Step]:
    names = (path.name for path in folder.iterdir() if path.is_dir())
    return order_steps(name for name in names if not name.startswith((".", "tmp")))


def open_source(name: Name, revision: str | None, scratch: Path | None = None) -> Source:
    """In a folder of checkpoints, a revision is a subfolder, and the default is the last."""
    if revision is not None and not isinstance(revision, str):
        raise InputError(f"A revision is a name such as 'step1000', not {revision!r}.")
    if (folder := local_folder(name)) is None:
        from jaxinterp.loading.hub import Revision

        return Revision(str(name), revision, scratch)
    steps = [step.name for step in folder_steps(folder)]
    if revision in (None, "main"):
        whole = any((folder / file).exists() for file in ("config.json", adapters.CONFIG_FILE))
        if whole or not steps:
            return Folder(folder, _run_around(folder))
        revision = steps[-1]
    if not (folder / revision).is_dir():
        raise InputError(f"{name} has no revision {revision!r}. {suggest(revision, steps)}")
    return Folder(folder / revision, folder)


def fetch(source: Source) -> Fetched:
    found = plan(source)
    adapter = fetch_adapter(source, found)
    paths = [found.base.fetch([name])[0] for name in found.shards]
    # Only now is the cache's copy whole, and fit to replace an earlier one for use offline.
    source.remember()
    found.base.remember()
    if adapter is not None:
        found = replace(found, spec=adapter.spec)
    weights = Stored(paths, adapter, fp8.block_of(found.config))
    return Fetched(**vars(found), label=source.label, weights=weights)


def fetch_adapter(source: Source, found: LoadPlan) -> adapters.Adapter | None:
    if found.adapter is None:
        return None
    settings, file = found.adapter
    return adapters.Adapter(settings, source.fetch([file])[0], found.spec)


def plan(source: Source) -> LoadPlan:
    base, adapter = source, _choose_adapter(source)
    has_weights = source.files.keys() & {*SINGLE_FILES, *INDEXES} or _named_weights(source)
    if adapter is not None and not has_weights:
        base = _open_base(adapter[0])
    if "config.json" not in base.files:
        raise InputError(f"{base.label} has no config.json. Give a model in Hugging Face format.")
    config = text_config(read_json(base.fetch(["config.json"])[0]))
    spec = make_spec(config)
    shards, warning = choose_weights(base)
    tokenizer = _tokenizer_folder(source) or _tokenizer_folder(base)
    end_ids = _generation_end_ids(source) or _generation_end_ids(base)
    end_ids = end_ids or Config(config).token_ids("eos_token_id")
    return LoadPlan(base, config, spec, shards, warning, adapter, tokenizer, end_ids)


def choose_weights(source: Source) -> tuple[list[str], str | None]:
    """The names of the files to load, and a warning if others were passed over."""
    names = [name for name in (*SINGLE_FILES, *INDEXES) if name in source.files]
    if named := _named_weights(source):
        if named not in source.files:
            raise InputError(
                f"{source.label} lacks {named}, which transformers_weights in its config.json "
                "names. Put that file beside the config, or remove the key."
            )
        names = [named]
    singles = [name for name in names if not name.endswith(".index.json")]
    lacking = None
    for index in (name for name in names if name not in singles):
        places = read_json(source.fetch([index])[0]).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise InputError(f"{index} of {source.label} has no weight_map. Get the file again.")
        shards = sorted(set(map(str, places.values())))
        if missing := [name for name in shards if name not in source.files]:
            lacking = lacking or f"{source.label} lacks {missing[0]}, which {index} names."
        elif stale := [name for name in singles if name not in shards]:
            # transformers prefers safetensors to a pickle, and then a single file to shards.
            if isinstance(source, Folder) and (stale[0], index) != (SINGLE_FILES[1], INDEXES[0]):
                if hold_same_weights(source.fetch(shards), source.fetch(stale)[0]):
                    return shards, None
                raise InputError(
                    f"{source.label} has both {stale[0]} and the shards that {index} names, with "
                    "different weights. Move away the one of those two files that is stale."
                )
            return shards, (
                f"{source.label} has both shards and {stale[0]}. Using the shards: such a single "
                "file is often stale, left from another checkpoint."
            )
        else:
            return shards, lacking and f"{lacking} Using the shards that {index} names."
    if singles:
        advice = f"Using {singles[0]}: check that it is the model you mean, and delete the index."
        return singles[:1], lacking and f"{lacking} {advice}"
    if lacking:
        raise InputError(f"{lacking} Get that file.")
    raise InputError(
        f"{source.label} has no weights: none of {', '.join([*SINGLE_FILES, *INDEXES])}. "
        "If it is a partial copy, get the rest."
    )


def _named_weights(source: Source) -> str:
    """The weight file or index that the config names in place of the usual ones, or ""."""
    config = read_json(source.fetch(["config.json"])[0]) if "config.json" in source.files else {}
    return Config(config).text("transformers_weights", "")


def _choose_adapter(source: Source) -> tuple[adapters.AdapterSettings, str] | None:
    files = [name for name in adapters.WEIGHT_FILES if name in source.files]
    if adapters.CONFIG_FILE not in source.files:
        if files:
            fault = f"{source.label} has {files[0]} but no {adapters.CONFIG_FILE}."
            if isinstance(source, Folder):
                raise InputError(f"{fault} Add that file to apply the adapter, or move it away.")
            warnings.warn(f"{fault} As in transformers, the adapter is not applied.", stacklevel=2)
        return None
    settings = adapters.AdapterSettings(source.fetch([adapters.CONFIG_FILE])[0], source.label)
    if not files:
        raise InputError(
            f"{source.label} has {adapters.CONFIG_FILE} but no {adapters.WEIGHT_FILES[0]}. Get "
            "that file, or remove the config if the adapter is already merged."
        )
    return settings, files[0]


def _open_base(adapter: adapters.AdapterSettings) -> Source:
    name = adapter.config.text("base_model_name_or_path")
    lead = f"{adapter.origin} is an adapter for {name}"
    fix = f"base_model_name_or_path in its {adapters.CONFIG_FILE}"
    try:
        base = open_source(name, adapter.config.values.get("revision"))
    except InputError as error:
        raise type(error)(f"{lead}, which does not load. {error} Or correct {fix}.") from None
    if adapters.CONFIG_FILE in base.files:
        raise InputError(f"{lead}, which holds an adapter itself. Point {fix} at a plain model.")
    return base


def _run_around(folder: Path) -> Path | None:
    """The folder above, if its subfolders are a training run's checkpoints."""
    above = Path(os.path.abspath(folder)).parent
    return above if _has_vocabulary(above) and folder_steps(above) else None


def _tokenizer_folder(source: Source) -> Path | None:
    if source.files.keys() & VOCABULARIES:
        # The config helps transformers to choose the tokenizer's class.
        names = [name for name in ("config.json", *TOKENIZER_FILES) if name in source.files]
        return source.fetch(names)[0].parent
    if isinstance(source, Folder) and source.run is not None and _has_vocabulary(source.run):
        return source.run
    return None


def _has_vocabulary(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in VOCABULARIES)


def _generation_end_ids(source: Source) -> tuple[int, ...]:
    if (name := "generation_config.json") not in source.files:
        return ()
    settings = Config(read_json(source.fetch([name])[0]), f"{name} of {source.label}")
    return settings.token_ids("eos_token_id")
