"""What a patch or a mean gives the teacher-forced tokens that follow a prompt.

A source prompt is followed by the same tokens as its base prompt, and each of them takes the value
of its twin there. A mean averages that over the references. Every distinct answer follows each
reference as a branch of its own, so a reference prompt is still run only once.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxinterp.engine.boxes import is_traced
from jaxinterp.engine.recording import Request
from jaxinterp.engine.values import Table
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import Batch


@dataclass(frozen=True)
class FollowingTokens:
    """The tokens after the prompts of `base`, as they are laid out after other prompts."""

    base: Batch
    tokens: Int[np.ndarray, "other answer token"]  # `other` has size 1 if all take the same
    answer_of: Int[np.ndarray, " prompt"]  # each base prompt's place along `answer`

    @classmethod
    def for_sources(cls, base: Batch) -> "FollowingTokens":
        return cls(base, base.tokens[:, None, base.width :], np.zeros(len(base), int))

    @classmethod
    def for_references(cls, base: Batch) -> "FollowingTokens":
        distinct, answer_of = np.unique(base.tokens[:, base.width :], axis=0, return_inverse=True)
        return cls(base, distinct[None], answer_of.reshape(-1))

    def after(self, other: Batch) -> Batch:
        """The source or reference prompts, followed by these tokens."""
        base, (_, answers, count) = self.base, self.tokens.shape
        steps = np.tile(base.positions[0, base.width :] - base.lengths[0], answers)
        branches = base.branch[base.width :] + base.branch.max() * np.arange(answers)[:, None]
        tokens = np.broadcast_to(self.tokens, (len(other), answers, count)).reshape(len(other), -1)
        xp = jnp if is_traced(other.tokens) else np
        return replace(
            other,
            tokens=xp.hstack([other.tokens, tokens], dtype=np.int32),
            positions=np.hstack([other.positions, other.lengths[:, None] + steps], dtype=np.int32),
            branch=np.concatenate([other.branch, branches.reshape(-1)]),
        )

    def with_own_keys(self, site: str, values: jax.Array) -> jax.Array:
        """Values [prompt, entry, ..., key] in which an answer's entries have only its own keys."""
        _, answers, count = self.tokens.shape
        if not sites.has_keys(site) or answers == 1:
            return values
        entries, width = values.shape[1], values.shape[-1] - answers * count
        answer = (np.arange(answers * count - entries, answers * count) // count).clip(0)
        keys = np.arange(width + count)
        keys = np.where(keys < width, keys, keys + count * answer[:, None])
        return jnp.take_along_axis(values, keys[None, :, None], -1)

    def locate_in(self, table: Table) -> Table:
        """A table whose last entries hold these tokens, with the entry that each of them takes."""
        assert table.entries is not None
        _, answers, count = self.tokens.shape
        first = next(iter(table.values.values())).shape[1] - answers * count
        entries = first + count * self.answer_of[:, None] + np.arange(count)
        entries = np.broadcast_to(entries, (len(table.entries), *entries.shape))
        return replace(table, entries=np.concatenate([table.entries, entries], 2))


def with_following(request: Request, followed: Batch) -> Request:
    """A request that also reads the tokens after the prompts, as its last entries and as keys."""
    every = np.tile(np.arange(followed.columns), (len(followed), 1))
    columns = np.hstack([request.columns, every[:, followed.width :]])
    return replace(request, columns=columns, run_columns=every)
