"""The study of "Arithmetic Without Algorithms" (Nikankin et al., ICLR 2025), with controls."""

from jaxinterp.arithmetic.classification import classify
from jaxinterp.arithmetic.dynamics import run_dynamics
from jaxinterp.arithmetic.heuristics import Heuristic
from jaxinterp.arithmetic.study import run_study

__all__ = ["Heuristic", "classify", "run_dynamics", "run_study"]
