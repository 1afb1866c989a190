"""Where the models and configs that ship with the package are."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["models", "configs"]) -> Path:
    """The checkout's top-level folder, or its copy inside an installed wheel."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name
