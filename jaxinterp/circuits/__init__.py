"""Circuits: the parts of a model that do a task, and how much of the task they do."""

from jaxinterp.circuits.circuit import Circuit
from jaxinterp.circuits.faithfulness import faithfulness

__all__ = ["Circuit", "faithfulness"]
