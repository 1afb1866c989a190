"""A plain pass over a batch, which runs a prefix that many prompts share only once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.engine import steady
from jaxinterp.engine.buckets import fine_bucket, padding_columns, power_of_two
from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import Taps, compiled, recorded
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.attention import KEYS_VALUES
from jaxinterp.nn.context import Context, KeysValues
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.transformer import forward

INPUT = "input"  # recorded like a point: what a stage is given
# Running a shared prefix apart costs a compile and a pass over the weights.
WORTH_SHARING_FLOPS = 2e10


class Edits(Protocol):
    """Edits made ready for the rows of one batch."""

    @property
    def first_column(self) -> int: ...

    @property
    def whole(self) -> bool:
        """Whether a user's function must see every prompt and position at once."""

    @property
    def sites(self) -> set[str]: ...

    def n_bytes(self, length: int) -> int:
        """The values that they hold for one prompt of so many tokens."""

    def take(self, rows: np.ndarray) -> "Edits": ...

    def ops(self, stage: int, slots: Slots) -> tuple[Op, ...]: ...


@dataclass(frozen=True)
class Past:
    """Keys and values that an earlier pass computed."""

    columns: range = range(0)  # of each key
    layers: dict[int, KeysValues] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    """One run of the columns from `start` on. The earlier ones are in `past`, or are padding."""

    network: Network
    batch: Batch
    edits: Edits | None
    start: int
    past: Past
    coarse: bool = True  # whether fewer compilations are worth some filler

    @classmethod
    def of(
        cls, network: Network, batch: Batch, edits: Edits | None, needed: int, last: int
    ) -> "Pass":
        """The cheapest pass up to stage `last` that computes every column from `needed` on."""
        if edits is not None and edits.whole:
            return cls(network, batch, edits, 0, Past())
        skipped = padding_columns(batch)
        limit = needed if edits is None else min(needed, edits.first_column)
        start = skipped if steady.is_steady() else shared_columns(network, batch, skipped, limit)
        past = _run_prefix(network, batch.cut(start), last) if start > skipped else Past()
        return cls(network, batch, edits, start, past)

    @property
    def slots(self) -> Slots:
        """Its columns in order, and then filler up to a bucket's size."""
        count = self.batch.columns - self.start
        size = steady.bucket(count, len(self.batch)) if self.coarse else fine_bucket(count)
        if self.edits is not None and self.edits.whole:
            size = count
        return Slots.of([self.start], self.batch.columns, self.past.columns, size)

    @property
    def key_columns(self) -> range:
        """The columns of the keys and values that it records, which include the past's."""
        first = self.past.columns.start if self.past.columns else self.start
        return range(first, self.start + len(self.slots))

    def key_of(self, columns: np.ndarray) -> np.ndarray:
        """Where each column is among its slots' keys. Below 0 if it was left out."""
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
        view, x = slots.view(self.batch), jax.device_put(self.batch.tokens[:, slots.columns])

        def context_of(stage: int) -> Context:
            ops = () if self.edits is None else self.edits.ops(stage, slots)
            wanted = tuple(point for point in record.get(stage, ()) if point != INPUT)
            return Context(view, Taps(ops=ops, record=wanted), self.past.layers.get(stage))

        stages = compiled(self.network, -1, max(record))
        for stage, output, context in forward(stages, x, context_of):
            if INPUT in record.get(stage, ()):
                yield stage, INPUT, x
            for point, value in recorded(context).items():
                if point == KEYS_VALUES and context.past is not None:
                    value = _joined(context.past, value, self.start - self.past.columns.start)
                yield stage, point, value
            x = output


def run_past(network: Network, batch: Batch, last: int) -> Past:
    """The unedited keys and values of a batch, in the layers up to stage `last`."""
    layers = range(min(last + 1, network.spec.layers))
    if not layers:
        return Past()
    # Distinct prefixes may share one in turn: worked examples, then a first operand.
    run = Pass.of(network, batch, None, batch.columns, last)
    found = run.run(dict.fromkeys(layers, (KEYS_VALUES,)))
    return Past(run.key_columns, {stage: value for stage, _, value in found})


def shared_columns(network: Network, batch: Batch, first: int, limit: int) -> int:
    """The column, from `first` to `limit`, up to which each distinct prefix is best run once."""
    token_flops = outline(network.spec).layer_flops * network.spec.layers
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
    """Each different prompt once, repeated up to a power of two, and where each row has gone."""
    marked = np.where(prefix.valid, prefix.tokens, -1)
    _, rows, inverse = np.unique(marked, axis=0, return_index=True, return_inverse=True)
    return prefix.take(np.resize(rows, power_of_two(len(rows)))), inverse.reshape(-1)


def _run_prefix(network: Network, prefix: Batch, last: int) -> Past:
    distinct, rows = distinct_prompts(prefix)
    past = run_past(network, distinct, last)
    layers = {stage: take_rows(kv, rows) for stage, kv in past.layers.items()}
    return Past(past.columns, layers)


@jax.jit
def take_rows(value: KeysValues, rows: jax.Array) -> KeysValues:
    return jax.tree.map(lambda x: x[rows], value)


@jax.jit(static_argnums=2)
def _joined(past: KeysValues, own: KeysValues, count: int) -> KeysValues:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[:, :, :count], b], 2), past, own)
