"""Show a progress bar with the time left."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

QUIET_SECONDS = 2.0  # unless a bar was asked for, shorter work shows none

_inside_bar = contextvars.ContextVar("inside_bar", default=False)


@contextlib.contextmanager
def bar(name: str, shown: bool | None) -> Iterator[Callable[[float], None]]:
    """Gives a function that is told what share of the work is done, from 0 to 1.

    By default it shows in terminals, and in notebooks that have ipywidgets. Work inside another's
    bar shows none.
    """
    if _inside_bar.get():
        yield lambda _: None
        return
    appears = time.monotonic() + (0 if shown else QUIET_SECONDS)
    with contextlib.ExitStack() as stack:
        stack.callback(_inside_bar.reset, _inside_bar.set(True))
        display: Progress | None = None

        def report(share: float) -> None:
            nonlocal display, shown
            if display is None and shown is not False and time.monotonic() >= appears:
                console = Console(stderr=True)
                if shown is None:
                    has_widgets = console.is_jupyter and find_spec("ipywidgets") is not None
                    shown = (console.is_terminal or has_widgets) and not jax.process_index()
                if shown:
                    columns = name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
                    display = Progress(*columns, console=console, transient=console.is_terminal)
                    stack.enter_context(display).add_task(name, total=1)
            if display is not None:
                display.update(display.task_ids[0], completed=round(share, 9))

        report(0)
        yield report
