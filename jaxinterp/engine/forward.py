"""Run one forward pass over a batch, under some edits, and yield the values that are asked for.

If many prompts start alike, each distinct start is run once, and the rest of the pass reads it as
its `Past`, as generation reads a key/value cache.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.engine import steady, whole_passes
from jaxinterp.engine.buckets import fine_bucket, padding_columns, power_of_two
from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import SiteSum, Taps, compiled, recorded
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import PAST_POINT, Context, LayerPast
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.transformer import forward

INPUT = "input"  # recorded like a point: what a stage is given
# Running a shared prefix apart costs a compile and a pass over the weights.
WORTH_SHARING_FLOPS = 2e10


class Edits(Protocol):
    """What a pass needs of its edits. `binding.BoundEdits` has it."""

    @property
    def first_column(self) -> int: ...

    @property
    def needs_full_batch(self) -> bool:
        """Whether a user's function must see every prompt and position at once."""

    @property
    def sites(self) -> set[str]: ...

    def n_bytes(self, length: int) -> int:
        """The values that they hold for one prompt of so many tokens."""

    def take(self, rows: np.ndarray) -> "Edits": ...

    def ops(self, stage: int, slots: Slots) -> tuple[Op, ...]: ...


@dataclass(frozen=True)
class Past:
    """What later tokens read of the columns that an earlier pass computed, such as their keys."""

    columns: range = range(0)  # of each key
    layers: dict[int, LayerPast] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    """One run of the columns from `start` on. The earlier ones are in `past`, or are padding."""

    network: Network
    batch: Batch
    edits: Edits | None
    start: int
    past: Past
    coarse: bool = True  # whether fewer compilations are worth some filler
    entry: tuple[int, jax.Array] | None = None  # a later stage to start at, and its input
    # What each stage sums at its slots, for a metric of activations.
    sums: Callable[[int, Slots], tuple[SiteSum, ...]] | None = None

    @classmethod
    def of(
        cls, network: Network, batch: Batch, edits: Edits | None, needed: int, last: int
    ) -> "Pass":
        """Plan the cheapest pass up to stage `last` that computes every column from `needed` on."""
        if runs_all_columns(network, edits):
            return cls(network, batch, edits, 0, Past())
        skipped = padding_columns(batch)
        limit = needed if edits is None else min(needed, edits.first_column)
        start = skipped if steady.is_steady() else shared_columns(network, batch, skipped, limit)
        past = _run_prefix(network, batch.cut(start), last) if start > skipped else Past()
        return cls(network, batch, edits, start, past)

    @property
    def slots(self) -> Slots:
        """The columns to compute in order, and then filler up to a bucket's size."""
        count = self.batch.columns - self.start
        size = steady.bucket(count, len(self.batch)) if self.coarse else fine_bucket(count)
        if runs_all_columns(self.network, self.edits):
            size = count
        return Slots.of([self.start], self.batch.columns, self.past.columns, size)

    @property
    def key_columns(self) -> range:
        """The columns of the keys and values that it records, which include the past's."""
        first = self.past.columns.start if self.past.columns else self.start
        return range(first, self.start + len(self.slots))

    def site_sums(self, stage: int, slots: Slots) -> tuple[SiteSum, ...]:
        return () if self.sums is None else self.sums(stage, slots)

    def key_of(self, columns: np.ndarray) -> np.ndarray:
        """Find each column among the keys of the pass, or give less than 0 if it is left out."""
        in_past = (
            columns - self.past.columns.start if self.past.columns else np.full_like(columns, -1)
        )
        return np.where(
            columns < self.start, in_past, len(self.past.columns) + columns - self.start
        )

    def run(self, record: Mapping[int, Sequence[str]]) -> Iterator[tuple[int, str, Any]]:
        """Yield (stage, point, value) for what `record` asks of each stage, and stop there.

        Values are [prompt, slot, ...], so column c is at `c - start`.
        """
        slots = self.slots
        view = slots.view(self.batch)
        first, x = self.entry or (-1, jax.device_put(self.batch.tokens[:, slots.columns]))

        def context_of(stage: int) -> Context:
            ops = () if self.edits is None else self.edits.ops(stage, slots)
            wanted = tuple(point for point in record.get(stage, ()) if point != INPUT)
            taps = Taps(ops=ops, record=wanted, sums=self.site_sums(stage, slots))
            return Context(view, taps, self.past.layers.get(stage))

        if self.network.spec.wrapped is None:
            steps = forward(compiled(self.network, first, max(record)), x, context_of)
        else:
            steps = whole_passes.forward(self.network, self.batch, context_of)
        for stage, output, context in steps:
            if INPUT in record.get(stage, ()):
                yield stage, INPUT, x
            for point, value in recorded(context).items():
                if point == PAST_POINT and context.past is not None:
                    value = _joined(context.past, value, self.start - self.past.columns.start)
                yield stage, point, value
            x = output


def runs_all_columns(network: Network, edits: Edits | None) -> bool:
    """Whether a pass can have no past: a user's function or module must see every position."""
    return network.spec.wrapped is not None or (edits is not None and edits.needs_full_batch)


def run_past(network: Network, batch: Batch, last: int) -> Past:
    """Compute the unedited past of a batch, such as its keys and values, up to stage `last`."""
    layers = range(min(last + 1, network.spec.layers))
    if not layers:
        return Past()
    # Distinct prefixes may share one in turn: worked examples, then a first operand.
    run = Pass.of(network, batch, None, batch.columns, last)
    by_stage = run.run(dict.fromkeys(layers, (PAST_POINT,)))
    return Past(run.key_columns, {stage: value for stage, _, value in by_stage})


def shared_columns(network: Network, batch: Batch, first: int, limit: int) -> int:
    """Find the column up to which it pays to run each distinct prefix only once."""
    token_flops = outline(network.spec).layer_flops.sum()
    best, best_saving = first, WORTH_SHARING_FLOPS / token_flops
    group = np.zeros(len(batch), np.int64)
    for column in range(first, min(limit, batch.width - 1)):
        token = np.where(batch.valid[:, column], batch.tokens[:, column] + 1, 0)
        distinct, group = np.unique(group * (network.spec.vocab + 1) + token, return_inverse=True)
        spared_prompts = len(batch) - power_of_two(len(distinct))
        if spared_prompts <= 0:
            break
        if spared_prompts * (column + 1 - first) > best_saving:
            best, best_saving = column + 1, spared_prompts * (column + 1 - first)
    return best


def distinct_prompts(prefix: Batch) -> tuple[Batch, np.ndarray]:
    """Keep each different prompt once, padded to a power of two, and say where each went."""
    marked = np.where(prefix.valid, prefix.tokens, -1)
    _, rows, inverse = np.unique(marked, axis=0, return_index=True, return_inverse=True)
    return prefix.take(np.resize(rows, power_of_two(len(rows)))), inverse.reshape(-1)


def _run_prefix(network: Network, prefix: Batch, last: int) -> Past:
    distinct, rows = distinct_prompts(prefix)
    past = run_past(network, distinct, last)
    layers = {stage: take_rows(kv, rows) for stage, kv in past.layers.items()}
    return Past(past.columns, layers)


@jax.jit
def take_rows(value: LayerPast, rows: jax.Array) -> LayerPast:
    return jax.tree.map(lambda x: x[rows], value)


@jax.jit(static_argnums=2)
def _joined(past: LayerPast, latest: LayerPast, count: int) -> LayerPast:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[:, :, :count], b], 2), past, latest)
