"""Tasks with a mathematical answer, exact grading, and a model's accuracy on them."""

from jaxinterp.eval.grading import Verdict, grade
from jaxinterp.eval.resampling import resample
from jaxinterp.eval.scoring import evaluate
from jaxinterp.eval.tasks import Task, arithmetic, read_tasks
from jaxinterp.files.sentences import sentences

__all__ = [
    "Task",
    "Verdict",
    "arithmetic",
    "evaluate",
    "grade",
    "read_tasks",
    "resample",
    "sentences",
]
