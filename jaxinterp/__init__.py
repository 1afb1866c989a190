"""Exact, fast interventions on language models, in JAX.

The names listed here are the public interface. Each is imported on first use, so that the command
line starts without JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "InputError": "errors",
    "NamedArray": "arrays",
    "named": "arrays",
    "at": "selections",
    "Selection": "selections",
    "Edit": "edits",
    "add": "edits",
    "apply": "edits",
    "mean": "edits",
    "patch": "edits",
    "project_out": "edits",
    "scale": "edits",
    "zero": "edits",
    "Prompts": "prompts",
    "Model": "model",
    "load": "model",
    "measure": "sweeps.measure",
    "sweep": "sweeps.api",
    "attribute": "attribution",
    "steering_vector": "steering",
}
_NAMESPACES = ("metrics", "eval", "plot", "tasks", "lens", "probes", "circuits", "checkpoints", "arithmetic")


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
