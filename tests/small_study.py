"""A study small enough for tests, of the checkpoints that `arithmetic/make_digits.py` trains."""

import contextlib
import io
from pathlib import Path
from unittest import mock

from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxinterp import cli, report

SERIES = Path(__file__).parent / "arithmetic" / "digits"
MODEL = str(SERIES / "step300")
CONFIG = """
operators = ["+", "-"]
places = ["tens", "units"]
probes = { prompts = 100, steps = 60, learning_rate = 0.05 }
neurons = { candidates = 12, at_least = 8 }
knockout = { prompts = 12, pool = 100, heuristics = 6, counts = [1, 3], headline = 3, pairs = 10 }
circuit = { reference = 12 }
accounts = { prompts = 12, terms = [2], headline = 2, period = 50 }
first_mlp = { shares = [0.1] }
report = { gallery = 1, explain = "17+18" }
heuristics = { custom = { "<i>carry</i>" = "op1 % 10 + op2 % 10 >= 10" } }

[prompts]
template = "<b>{op1}{operator}{op2} ="
max_operand = 24
discovery = 12
evaluation = 12
"""


def command(*arguments):
    """What `jaxinterp ARGUMENT...` prints, and its progress lines.

    Figures are drawn small and are not laid out, which would take longer than all the rest of them.
    """
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(report, "_DPI", 40),
        mock.patch.object(ConstrainedLayoutEngine, "execute", lambda *_: None),
    ):
        cli.app([str(argument) for argument in arguments], standalone_mode=False)
    return out.getvalue(), err.getvalue()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
