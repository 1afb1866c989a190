"""What the commands share: loading a model from flags, and printing."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from jaxinterp.errors import InputError, suggest

if TYPE_CHECKING:
    from jaxinterp.model import Model

_MESH_AXES = ("data", "model")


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


def choose_mesh(text: str | None) -> dict[str, int] | None:
    """The mesh that --mesh names, or else work spread over every device. None is one device."""
    if text is not None:
        return parse_mesh(text)
    import jax

    return {"data": jax.device_count(), "model": 1} if jax.device_count() > 1 else None


def require_model(name: str | None) -> str:
    if not name:
        raise InputError("No model is named. Pass --model, or set `model` in the config.")
    return name


def load_model(
    name: str | None,
    *,
    revision: str | None = None,
    dtype: str = "float32",
    mesh: str | None = None,
) -> Model:
    """The model that the flags and the config name, on all devices unless `mesh` says otherwise."""
    name, devices = require_model(name), choose_mesh(mesh)
    from jaxinterp.model import load

    return load(name, revision=revision, dtype=dtype, mesh=devices)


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
