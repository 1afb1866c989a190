"""Run a patch's source prompts or a mean's reference prompts, and keep the values that are needed.

For an answer of several tokens, a source prompt is followed by the same tokens as its base prompt,
and each of those takes the value of its twin there. A mean averages that over the references. Every
distinct answer follows each reference as a branch of its own, so a reference is still run only
once.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxinterp.engine import steady
from jaxinterp.engine.forward import Past
from jaxinterp.engine.recording import Activations, Values, hide_unseen, read, read_all
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.network import Network
from jaxinterp.resolve.pairing import ReferencePairing, SourceColumns, SourcePairing
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import Request
from jaxinterp.resolve.values import ValueTable

# What follows the other prompts: each its own answer, or all of them every distinct answer.
Answers = Int[np.ndarray, "#other answer token"]
# By site: the columns to read of the other prompts, and which of them each base token takes.
Lookups = Mapping[str, tuple[Int[np.ndarray, "other entry"], SourceColumns]]


def patch_tables(
    network: Network,
    region: Region,
    pairings: Mapping[str, SourcePairing],
    rows: np.ndarray,
    base: Batch,
    is_followed: bool,
    shared: tuple[int, Past] | None,
) -> dict[str, ValueTable]:
    """Run the sources of some `rows`, whose own prompts are `base`."""
    lookups = {}
    for site, pairing in pairings.items():
        columns, entries = pairing.packed(0 if shared is None else shared[0])
        lookups[site] = columns[rows], entries[:, rows]
    source = next(iter(pairings.values())).source.take(rows)
    answers = base.tokens[:, None, base.width :] if is_followed else None
    tables = _tables(partial(read, shared=shared), network, region, base, source, lookups, answers)
    return _with_answers(tables, base, np.zeros(len(base), int)) if is_followed else tables


def mean_tables(
    network: Network,
    region: Region,
    pairings: Mapping[str, ReferencePairing],
    base: Batch,
    is_followed: bool,
) -> dict[str, ValueTable]:
    """Average the references. If they are followed by answers, the tables must be `located` too."""
    lookups = {site: (pairing.columns, pairing.entries) for site, pairing in pairings.items()}
    reference = next(iter(pairings.values())).reference
    answers = np.unique(base.tokens[:, base.width :], axis=0)[None] if is_followed else None
    run = partial(read_all, average=True)
    return _tables(run, network, region, base, reference, lookups, answers)


def located(means: dict[str, ValueTable], base: Batch) -> dict[str, ValueTable]:
    """Point the tokens after each prompt at the means of that prompt's own answer."""
    _, answer_of = np.unique(base.tokens[:, base.width :], axis=0, return_inverse=True)
    return _with_answers(means, base, answer_of.reshape(-1))


def _tables(
    run: Callable[..., Activations],
    network: Network,
    region: Region,
    base: Batch,
    other: Batch,
    lookups: Lookups,
    answers: Answers | None,
) -> dict[str, ValueTable]:
    requests, tables = {}, {}
    other = other if answers is None else _followed(other, base, answers)
    every = np.tile(np.arange(other.columns), (len(other), 1))
    for site, (columns, _) in lookups.items():
        # Blank entries keep a table's shape steady. The answers' tokens are its last entries.
        blanks = np.full((len(columns), steady.filler(columns.shape[1])), -1)
        columns = np.hstack([columns, blanks, every[:, other.width :]])
        requests[site] = Request(region.stages[site], columns, run_columns=every)
    activations = run(network, other, None, requests)
    for site, request in requests.items():
        values = {stage: activations[site, stage] for stage in request.stages}
        values = hide_unseen(network, other, site, request, values)
        if answers is not None and region.layout(site).has_keys:
            values = {stage: _with_own_keys(each, answers) for stage, each in values.items()}
        tables[site] = ValueTable(values, lookups[site][1], other.width - base.width)
    return tables


def _followed(other: Batch, base: Batch, answers: Answers) -> Batch:
    """Put the answers after the other prompts, each with the branches that it has in `base`."""
    count = answers.shape[1]
    steps = np.tile(base.positions[0, base.width :] - base.lengths[0], count)
    branches = base.branch[base.width :] + base.branch.max() * np.arange(count)[:, None]
    tokens = np.broadcast_to(answers.reshape(len(answers), -1), (len(other), len(steps)))
    xp = jnp if is_traced(other.tokens) else np
    return replace(
        other,
        tokens=xp.hstack([other.tokens, tokens], dtype=np.int32),
        positions=np.hstack([other.positions, other.lengths[:, None] + steps], dtype=np.int32),
        branch=np.concatenate([other.branch, branches.reshape(-1)]),
    )


def _with_own_keys(values: Values, answers: Answers) -> Values:
    """Leave each answer's entries the keys of the prompt and of that answer alone."""
    _, count, length = answers.shape
    entries, width = values.shape[1], values.shape[-1] - count * length
    answer = (np.arange(count * length - entries, count * length) // length).clip(0)
    keys = np.arange(width + length)
    keys = np.where(keys < width, keys, keys + length * answer[:, None])
    return jnp.take_along_axis(values, np.expand_dims(keys, (0, *range(2, values.ndim - 1))), -1)


def _with_answers(
    tables: dict[str, ValueTable], base: Batch, answer_of: Int[np.ndarray, " prompt"]
) -> dict[str, ValueTable]:
    """Extend each table's `entries` over the tokens after the prompts, which it holds last."""
    length, extended = base.columns - base.width, {}
    for site, table in tables.items():
        assert table.entries is not None
        first = next(iter(table.values.values())).shape[1] - (answer_of.max() + 1) * length
        entries = first + length * answer_of[:, None] + np.arange(length)
        entries = np.broadcast_to(entries, (len(table.entries), *entries.shape))
        extended[site] = replace(table, entries=np.concatenate([table.entries, entries], 2))
    return extended
