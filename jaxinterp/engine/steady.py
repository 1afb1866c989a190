"""Keep shapes steady in a training loop, where they must not depend on what a minibatch says.

An ordinary pass is cut to fit its prompts: it runs a shared prefix apart, and adds little filler.
Each such cut is a shape of its own to compile, which pays once but not at every step.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from jaxinterp.engine.buckets import coarse_bucket, length_group

_steady = contextvars.ContextVar("steady", default=False)


@contextlib.contextmanager
def steady_shapes() -> Iterator[None]:
    """Within it no prefix is shared, and lengths are rounded up to 16, 24, 32, 48 and so on."""
    token = _steady.set(True)
    try:
        yield
    finally:
        _steady.reset(token)


def is_steady() -> bool:
    return _steady.get()


def bucket(slots: int, prompts: int) -> int:
    """How many slots a plain pass computes for so many columns."""
    return length_group(slots) if is_steady() else coarse_bucket(slots, prompts)


def filler(tokens: int) -> int:
    """How many blanks to add to what is read of a prompt's tokens. A single token needs none."""
    return length_group(tokens) - tokens if is_steady() and tokens > 1 else 0
