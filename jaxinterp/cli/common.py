"""What the commands share: their flags, and printing."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from jaxinterp.errors import InputError, suggest

_MESH_AXES = ("data", "model")


@dataclass(frozen=True)
class Flags:
    """The arguments and flags that several commands have."""

    command: str
    config: str = ""
    out: Path = Path()
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    mesh: str | None = None
    dry_run: bool = False
    device: str | None = None
    host_memory: str | None = None

    def __post_init__(self) -> None:
        if self.device is not None and not self.dry_run:
            raise InputError(
                "--device names hardware to plan for, so it needs --dry-run. A real run takes the "
                "devices that JAX finds."
            )
        if self.mesh is not None:
            parse_mesh(self.mesh)


def parse_mesh(text: str) -> dict[str, int]:
    """`data=2,model=2` as a dict. An axis left out has size 1."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,5})\s*", part)
        if found is None or found[1] in sizes:
            raise InputError(f"Cannot read --mesh {text!r}. Write it like data=2,model=2.")
        if found[1] not in _MESH_AXES:
            raise InputError(f"--mesh has no axis {found[1]!r}. {suggest(found[1], _MESH_AXES)}")
        sizes[found[1]] = int(found[2])
    return {axis: sizes.get(axis, 1) for axis in _MESH_AXES}


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise InputError(f"Cannot use --shard {text!r}. Write I/N with I from 0 to N-1, like 0/4.")
    return int(match[1]), int(match[2])


def say(text: object = "", *, file: TextIO | None = None) -> None:
    """Print text as it is. A prompt's brackets are no markup and its escape codes do not run."""
    file = sys.stdout if file is None else file
    shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))
    encoding = file.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print right-aligned columns."""
    lines = [[str(cell).replace("\n", r"\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
