"""Repeat an analysis over the checkpoints of a training run."""

from jaxinterp.checkpoints.figure import plot
from jaxinterp.checkpoints.listing import Checkpoint, find
from jaxinterp.checkpoints.series import run

__all__ = ["Checkpoint", "find", "plot", "run"]
