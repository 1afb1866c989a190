"""Edge attribution patching (EAP), and its integrated-gradient form (EAP-IG)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinterp.circuits import wiring
from jaxinterp.circuits.pairs import (
    LayerRun,
    PairedRuns,
    Pairs,
    UneditedRun,
    embedding_change,
    head_changes,
    scored_hidden,
)
from jaxinterp.engine.backward import under_rule
from jaxinterp.engine.jobs import Chunk, Job, open_job
from jaxinterp.engine.readout import AnyHidden
from jaxinterp.engine.scoring import metric_on_host, metric_with_gradient
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Model
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import Context, Heads, Stream, Streams
from jaxinterp.nn.ends import FinalNorm
from jaxinterp.nn.network import Network, Packed
from jaxinterp.nn.products import einsum, wide
from jaxinterp.nn.relevance import Rule, check_rule, method_name
from jaxinterp.nn.sharding import replicate, split_work, to_host
from jaxinterp.storage.identity import weights_identity
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps.ledger import Ledger, open_ledger
from jaxinterp.sweeps.manifest import metric_digest, prompts_digest
from jaxinterp.sweeps.problem import report_not_finite

# A store keeps the sum over each part of the prompts. These numbers are part of its format.
MOST_PARTS, SMALLEST_PART = 16, 64

Scores = Float[np.ndarray, "sender receiver"]


def attribute_edges(
    model: Model,
    prompts: PromptsLike,
    *,
    source: PromptsLike,
    metric: MetricLike,
    steps: int | None = None,
    store: str | PathLike[str] | None = None,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
    rule: Rule = "gradient",
) -> xr.DataArray:
    """Estimate for every edge how the mean metric changes when that edge alone is patched.

    This is edge attribution patching (EAP). An edge's score is the change in its sender's output
    from the base to the source prompt, times the gradient at its receiver's input. The score is
    summed over positions and averaged over prompts. If a higher metric is better, an edge that the
    behaviour needs scores below 0. The entry of `ji.circuits.EdgeCircuit` defines the edges.

    A score can be far off, even in its sign, especially without `steps`. Check what you find with
    `ji.circuits.faithfulness` or `ji.circuits.path_patch`, which are exact.

    Args:
        model: The model, from `ji.load`.
        prompts: The base prompts: texts, lists of token ids or `ji.Prompts`.
        source: One source prompt for each prompt, with the same number of tokens.
        metric: One metric of the logits that has a gradient.
        steps: How many gradients to average (EAP-IG). With `steps=n`, they come from runs whose
            embedding lies 0, 1/n, ... (n - 1)/n of the way from the source's to the base's. By
            default, the gradient is that of the base run alone (EAP).
        store: A folder that saves the scores as they come, so that repeating the call resumes it.
        mesh: How to spread the model over devices for this call, as in `ji.load`.
        memory: The most memory that activations may take on each device, in bytes or as text such
            as `"4GB"`. The prompts run in chunks that fit.
        progress: Whether to show a progress bar. By default, it shows in terminals and notebooks.
        bos: Whether the prompts start with a BOS token. By default the tokenizer decides.
        rule: `"relevance"` puts the relevance rules of `ji.attribute` in place of each gradient,
            with or without `steps`.

    Returns:
        An `xarray.DataArray` with the axes `sender` and `receiver`. A pair that is not an edge is
        NaN. `attrs["baseline"]` is the mean metric of the unedited model.

    Raises:
        InputError: If the metric is `accuracy`, which has no gradient, or `kl` without `steps`.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts, answers = ["12+34=", "50+27="], ["46", "77"]
        >>> source, source_answers = ["41+34=", "13+27="], ["75", "40"]
        >>> metric = ji.metrics.logit_diff(answers, source_answers)
        >>> scores = ji.circuits.attribute_edges(
        ...     model, prompts, source=source, metric=metric, steps=5
        ... )
        >>> scores.dims
        ('sender', 'receiver')
        >>> bool(scores.sel(sender="mlp3", receiver="logits") < 0)  # the sums need the last MLP
        True

    Notes:
        - The two methods are `EAP` and `EAP-IG-inputs` of https://github.com/hannamw/EAP-IG. Its
          notebook differentiates a loss, so its scores have the opposite sign.
        - A source prompt is followed by the same teacher-forced answer as its base prompt.
        - The tokens before the first one that differs are run once, without gradients.
        - A store keeps the summed scores of each part of the prompts, and the call resumes with
          the next part. There are up to 16 parts, each of about 64 prompts or more.
    """
    check_rule(rule)
    whole_number = isinstance(steps, int | np.integer) and not isinstance(steps, bool)
    if steps is not None and not (whole_number and steps >= 1):
        raise InputError(f"steps={steps!r} must be a whole number, 1 or more, or None for EAP.")
    pairs = Pairs.of(model, prompts, source, metric, bos, mesh)
    spec, name, kind = pairs.network.spec, pairs.scorer.name, pairs.scorer.readout.kind
    if kind == "accuracy" or (kind == "kl" and steps is None):
        raise InputError(
            f"{name} has no gradient at the unedited run, so every score would be 0. Use "
            f"logit_diff or log_prob{', or give steps=' if kind == 'kl' else ''}."
        )
    shares = [1.0] if steps is None else [step / steps for step in range(steps)]
    network, real, count = pairs.network, wiring.exists(spec), len(pairs.scorer.batch)
    parts = 1 if store is None else min(math.ceil(count / SMALLEST_PART), MOST_PARTS)
    coords: dict[str, Any] = {"sender": wiring.senders(spec), "receiver": wiring.receivers(spec)}
    blank = np.broadcast_to(np.array(np.nan, wide(network.dtype)), (*real.shape, parts))
    template = xr.DataArray(blank, coords | {"part": np.arange(parts)})

    rows_of_parts = np.array_split(np.arange(count), parts)

    def fill(network: Network, ledger: Ledger, todo: np.ndarray, share: float) -> None:
        scoring = _Scoring(replace(pairs, network=network), shares, rule, job)
        if scoring.baseline is not None:
            sums = np.array([scoring.baseline[rows].sum() for rows in rows_of_parts])
            ledger.write_baseline(np.arange(parts), sums, np.full(parts, np.nan))
        for part in todo:
            scores, baseline = scoring.summed(rows_of_parts[part], share / len(todo))
            column, scores = np.array([part]), np.where(real, scores, np.nan)
            ledger.write_baseline(column, np.array([baseline]), np.array([np.nan]))
            ledger.write(np.arange(real.size), column, scores.reshape(-1, 1))

    def recompute(network: Network, stored: Progress, empty: Ledger) -> None:
        fill(network, empty, np.flatnonzero(stored.done.any(0))[:1], 0)

    def manifest() -> dict[str, Any]:
        return {
            "method": method_name("edge attribution", rule),
            **weights_identity(network),
            "dtype": network.dtype_name,
            "tokens": prompts_digest(pairs.scorer.batch),
            "source": prompts_digest(pairs.source),
            "metric": metric_digest(pairs.scorer),
            "steps": None if steps is None else int(steps),
        }

    with (
        open_job(network, "attribute_edges", memory, progress) as job,
        open_ledger(template, manifest, network, recompute, store) as ledger,
    ):
        todo = np.flatnonzero(~(ledger.progress.done.all(0) & ledger.progress.baseline_done))
        if len(todo):
            fill(network, ledger, todo, 1)
        found = ledger.finish({"metric": name})
    scores = (found.values.sum(1) / count).reshape(real.shape)
    report_not_finite(scores, real, name)
    coords |= wiring.sharing_coordinate(spec)
    baseline = float(found.baseline.sum(dtype=float) / count)
    attrs = {"metric": name, "baseline": baseline, "rule": rule}
    return xr.DataArray(scores, coords, ("sender", "receiver"), name, attrs)


class _Scoring:
    """Sums edges' scores over prompts, each the mean over runs at some `shares` of the way."""

    def __init__(self, pairs: Pairs, shares: list[float], rule: Rule, job: Job) -> None:
        self.pairs, self.shares, self.rule, self.job = pairs, shares, rule, job
        # A user's metric sees all prompts, so its values and gradients take a pass of their own.
        self.baseline: np.ndarray | None = None
        self.seeds: list[np.ndarray] = []
        if pairs.scorer.needs_full_batch:
            every = job.gather(pairs.scorer.batch.lengths, pairs.need, self._hidden_states, share=0)
            base, network, scorer = every[:, :1], pairs.network, pairs.scorer
            self.baseline = metric_on_host(network, scorer, base, None)
            for index in range(len(shares)):
                _, gradient = metric_with_gradient(network, scorer, every[:, index + 1, None], base)
                self.seeds.append(to_host(network.mesh, gradient))

    def summed(self, rows: np.ndarray, share: float) -> tuple[Scores, float]:
        """The sums of these prompts' scores and of their baselines."""
        lengths, scores, baseline = self.pairs.scorer.batch.lengths, np.zeros(()), 0.0
        for _, found in self.job.map(lengths, self.pairs.need, self._chunk, share, rows):
            scores, baseline = scores + found[0], baseline + found[1]
        return scores, baseline

    def _hidden_states(self, chunk: Chunk) -> np.ndarray:
        runs = PairedRuns(self.pairs, chunk.rows)
        streams = [_run_between(runs, share).final for share in (1.0, *self.shares)]
        return np.concatenate([to_host(runs.network.mesh, runs.hidden(x)) for x in streams], 1)

    def _chunk(self, chunk: Chunk) -> tuple[Scores, float]:
        pairs, rows = self.pairs, chunk.rows
        runs, scores = PairedRuns(pairs, rows), np.zeros(())
        base, is_real = runs.hidden(runs.base.final), np.arange(len(rows)) < chunk.real
        for index, share in enumerate(self.shares):
            run = _run_between(runs, share)
            if self.seeds:
                seed: Any = self.seeds[index][rows]
            else:
                hidden = runs.hidden(run.final)
                _, seed = metric_with_gradient(pairs.network, runs.scorer, hidden, base)
            final = under_rule(runs.network.final, self.rule)
            gradient = _before_final_norm(final, run.final, runs.scored, seed, is_real)
            found = _scores(runs, run, gradient, self.rule)
            scores = scores + found.astype(float) / len(self.shares)
            chunk.report((index + 1) / len(self.shares))
        if self.baseline is None:
            baseline = metric_on_host(pairs.network, runs.scorer, base, None)
        else:
            baseline = self.baseline[rows]
        return scores, float(baseline[: chunk.real].sum())


def _run_between(runs: PairedRuns, share: float) -> UneditedRun:
    """The run whose embedding is this share of the way from the source's to the base's."""
    if share in (0, 1):
        return runs.base if share else runs.source
    return runs.run(_between(runs.source.layers[0].x, runs.base.layers[0].x, share))


def _scores(runs: PairedRuns, run: UneditedRun, gradient: Stream, rule: Rule) -> Scores:
    """Summed over the prompts. Pairs that are no edge hold rubbish."""
    network, base, source = runs.network, runs.base.layers, runs.source.layers
    blocks = [under_rule(network.block(layer), rule) for layer in range(network.spec.layers)]
    changes = embedding_change(network.spec, source[0].x, base[0].x)
    for layer, first in enumerate(wiring.first_senders(network.spec)[:-1]):
        z = run.layers[layer].z
        changes = _add_changes(changes, blocks[layer], first, source[layer], base[layer], z)
    found = [_products(network.mesh, changes, gradient)]
    for layer in reversed(range(network.spec.layers)):
        x, context = run.layers[layer].x, runs.context(layer)
        gradient, scores = _reversed(blocks[layer], x, context, changes, gradient)
        found.append(scores)
    return np.concatenate(jax.device_get(found[::-1]), 1)


@jax.jit
def _between(source: Stream, base: Stream, share: float) -> Stream:
    return (source + share * (base.astype(wide(base.dtype)) - source)).astype(base.dtype)


@jax.jit
def _before_final_norm(
    final: Packed[FinalNorm],
    stream: Stream,
    scored: np.ndarray,
    seed: AnyHidden,
    is_real: np.ndarray,
) -> Stream:
    """The gradient at the final norm's input. It is 0 for prompts that only fill out a chunk."""
    _, pull = jax.vjp(lambda x: scored_hidden(final, x, scored), stream)
    return jnp.where(is_real[:, None, None], pull(seed)[0], 0)


@jax.jit(donate_argnums=0)
def _add_changes(
    changes: Streams, packed: Packed[Block], first: int, new: LayerRun, old: LayerRun, z: Heads
) -> Streams:
    """Fill in the changes of one layer's heads and MLP, which are the senders from `first` on."""
    block = BlockParts(packed.unpack())
    heads = head_changes(block, new.z, old.z)
    if block.heads_norm is not None:
        # A head's change then reaches the stream through the norm of all heads' sum.
        total = block.heads_sum(z).astype(changes.dtype)
        heads = jax.vmap(jax.linearize(block.heads_norm, total)[1])(heads)
    own = jnp.concatenate([heads, (new.mlp_out.astype(changes.dtype) - old.mlp_out)[None]])
    return jax.lax.dynamic_update_slice_in_dim(changes, own, first, 0)


@jax.jit(static_argnums=0)
def _products(mesh: Mesh | None, changes: Streams, gradients: Stream | Streams) -> Array:
    """The scores [sender, receiver], from the gradient at one receiver or at several."""
    gradients = gradients.reshape(-1, *changes.shape[1:]).astype(changes.dtype)
    return replicate(mesh, einsum("sbte,rbte->sr", changes, gradients))


@jax.jit
def _reversed(
    packed: Packed[Block], x: Stream, context: Context, changes: Streams, gradient: Stream
) -> tuple[Stream, Array]:
    """One layer run again and reversed: its input's gradient, and its receivers' scores."""
    block, mesh = BlockParts(packed.unpack()), packed.mesh

    def written(reads: Streams, mlp_read: Stream) -> Stream:
        attn_out, mlp_out = block.outputs(mlp_read, block.heads_reading(reads, context))
        return attn_out + mlp_out

    x = split_work(mesh, x)
    _, pull = jax.vjp(written, jnp.broadcast_to(x, (block.mixer.counts.inputs, *x.shape)), x)
    at_heads, at_mlp = pull(gradient)
    gradients = jnp.concatenate([at_heads, at_mlp[None]])
    return split_work(mesh, gradient + gradients.sum(0)), _products(mesh, changes, gradients)
