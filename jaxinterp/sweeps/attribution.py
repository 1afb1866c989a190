"""`ji.attribute`: estimate a sweep from one backward pass, and find its largest cells exactly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.interventions.sites import is_whole
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Edits, Model
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.relevance import Rule, check_rule, method_name
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps.api import Axis, AxisOfEdits, Folder, check_chunk
from jaxinterp.sweeps.gradients import estimate_cells, estimate_flops
from jaxinterp.sweeps.ledger import Ledger, open_ledger
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import (
    Problem,
    joined,
    make_problems,
    report_not_finite,
)
from jaxinterp.sweeps.search import Search

CHECKED_PROMPTS = 32  # when a store is opened


def attribute(
    model: Model,
    prompts: PromptsLike,
    edit: Edit | AxisOfEdits,
    *,
    over: Axis | Sequence[Axis],
    metric: MetricLike,
    exact: int = 0,
    background: Edits = (),
    store: Folder | None = None,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
    rule: Rule = "gradient",
) -> xr.DataArray:
    """Estimate a whole sweep from one backward pass (attribution patching).

    The estimate of a cell is `baseline + change * gradient`: the change that the edit makes to the
    activation, times the metric's gradient there. An estimate can be far off, even in its sign. To
    rely on the largest effects, give `exact`.

    Args:
        model: The model, from `ji.load`.
        prompts: The base prompts: texts, lists of token ids or `ji.Prompts`.
        edit: The edit to estimate, or an axis of edits, as in `ji.sweep`.
        over: The axis or axes whose cells are estimated, as in `ji.sweep`.
        metric: One metric that has a gradient.
        exact: How many cells of largest true effect to search for and patch exactly. A cell's
            effect is its mean difference from the baseline, and its sign is ignored.
        background: Edits that apply first, in every cell and in the baseline.
        store: A folder that saves the estimates, so that repeating the call resumes it. It keeps
            no exact values, so `exact` may change between calls.
        mesh: How to spread the model over devices for this call, as in `ji.load`.
        memory: The most memory that activations may take on each device, in bytes or as text such
            as `"4GB"`.
        chunk: The most cells to patch exactly at once.
        progress: Whether to show a progress bar. By default, it shows in terminals and notebooks.
        bos: Whether the prompts start with a BOS token. By default the tokenizer decides.
        rule: `"gradient"` uses the true gradient. `"relevance"` uses the relevance rules of RelP
            (arXiv 2508.21258), which the notes list.

    Returns:
        An `xarray.DataArray` laid out as the result of `ji.sweep`, with the coordinate `baseline`.
        `attrs["rule"]` names the rule, and `attrs["flops"]` is the matrix work, counted as a sweep
        counts it. With `exact=n`, the result also has the following.

        - The boolean coordinate `top` marks the n cells of largest effect.
        - The boolean coordinate `exact` marks every cell that was patched alone, which is usually
          more than n cells. The other cells hold estimates.
        - `attrs["threshold"]` is the size of the nth effect, to within rounding.
        - `attrs["groups"]` is how many groups of cells were patched.
        - `attrs["largest_residual"]` is the most by which a group that passed its check differed
          from the sum of its estimates. It is NaN if no group passed.
        - `attrs["exact_correlation"]` is Pearson's correlation of the n effects with their
          estimates. It is NaN for fewer than 3 cells.
        - `attrs["exact_error"]` is `norm(estimates - effects) / norm(effects)` over the n cells.
          0 is perfect, and 1 is no better than guessing 0.

    Raises:
        InputError: If the metric is `accuracy` or `kl`, which have no gradient at the unedited
            run, or if the edit is of `router_logits` and `exact` is 0.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts, answers = ["12+34=", "50+27="], ["46", "77"]
        >>> source, source_answers = ["41+34=", "13+27="], ["75", "40"]
        >>> metric = ji.metrics.logit_diff(answers, source_answers)
        >>> edit = ji.patch(ji.at("z"), source=source)
        >>> over = ("layer", "head")
        >>> heads = ji.attribute(model, prompts, edit, over=over, metric=metric, exact=1)
        >>> heads.dims
        ('layer', 'head', 'prompt')
        >>> np.argwhere(heads.top.values).tolist()  # head 2 of layer 0 has the largest effect
        [[0, 2]]

    Notes:
        The search for `exact=n` has three steps.

        1. It patches cells in the order of their estimates, until the remaining estimates are
           under half of the nth exact effect.
        2. It patches all other cells in random groups of 64, such as 64 neurons of one layer. It
           flags a group whose effect differs from the sum of its estimates by over half of the nth
           effect.
        3. It splits each flagged group and patches the parts, down to single cells. If over a
           quarter of the groups are flagged, it patches every cell.

        Only an axis of 128 or more neurons, features or dimensions is grouped. Heads, experts,
        layers and positions are all patched singly, because their estimates are too poor to check
        in groups.

        `rule="relevance"` changes these derivatives. The forward pass and the baseline stay the
        same.

        - Every norm's denominator is a constant, though LayerNorm still subtracts the mean. This
          covers the norms before a sublayer, after a sublayer (Gemma, OLMo), on queries and keys
          (Qwen3, Gemma 3, OLMo), and the final norm.
        - The derivative of an MLP's activation function f is `f(x) / x`, and at 0 its limit.
        - A gated MLP's product passes half to each factor. So `mlp_pre`, which is the gate alone,
          gets half too.
        - Each expert's MLP, and the shared expert, follow those two rules for MLPs.
        - All else keeps its true gradient: attention's products and softmax, Gemma's soft caps,
          the metric, routers, sigmoid gates, and delta layers with the norms inside them.

        These rules also hold.

        - Both values of `rule` work in every model family and dtype. A store that was made under
          one rule refuses the other.
        - `ji.metrics.indirect_effect` is estimated by putting the estimates of its two
          log-probabilities into its formula.
        - A gradient holds each token's choice of experts fixed, so it misses a change of routing.
          To screen experts, zero `expert_out`.
    """
    check_rule(rule)
    if rule == "relevance":
        outline(model.spec).require_parts("rule='relevance'")
    check_chunk(chunk)
    if not is_whole(exact, 0):
        raise InputError(f"exact={exact!r} must be a number of cells, 0 or more.")
    axis, problems = make_problems(model, prompts, edit, over, metric, background, bos, mesh)
    problem, share = joined(axis, problems), (0.2 if exact else 1) / len(problems)
    name, cells = problem.scorer.name, problem.cells
    if problem.scorer.readout.kind in ("accuracy", "kl"):
        raise InputError(
            f"{name} has no gradient at the unedited run, so every estimate would be 0. "
            "Use logit_diff or log_prob, or sweep."
        )
    if not exact and any("router_logits" in each.edit.sites for each in problems):
        raise InputError(
            "An edit of router_logits changes which experts are chosen, which no gradient shows. "
            "Use ji.sweep, or give exact=. To estimate what an expert adds, edit expert_out."
        )
    network, template = problem.network, problem.template
    method = method_name("attribution", rule)

    def recompute(network: Network, stored: Progress, empty: Ledger) -> None:
        with empty.split(len(problems)) as ledgers:
            for each, ledger in zip(problems, ledgers, strict=True):
                prompts = _prompts_to_check(each, stored)
                estimate_cells(replace(each, network=network), ledger, job, 0, rule, prompts)

    with open_job(network, "attribute", memory, progress) as job:
        with open_ledger(
            template, lambda: manifest(problems, method), network, recompute, store
        ) as ledger:
            with ledger.split(len(problems)) as ledgers:
                for each, part in zip(problems, ledgers, strict=True):
                    estimate_cells(each, part, job, share, rule)
            estimates = ledger.finish({"metric": name})
        values, attrs = estimates.values, {"flops": sum(map(estimate_flops, problems))}
        if exact:
            search = Search(problems, values - estimates.baseline, int(exact), job, chunk)
            search.run()
            values[search.is_exact] = search.effects[search.is_exact] + estimates.baseline
            attrs |= search.agreement() | {
                "flops": attrs["flops"] + search.flops,
                "threshold": search.threshold,
                "groups": search.groups,
                "largest_residual": float(search.largest_residual),
            }
    report_not_finite(values, cells.measured, name)
    result = problem.label(values, estimates.baseline).assign_attrs(attrs, complete=True, rule=rule)
    if exact:
        result.coords["exact"] = tuple(cells.coords), search.is_exact.reshape(cells.shape)
        is_top = np.isin(np.arange(len(cells)), search.top)
        result.coords["top"] = tuple(cells.coords), is_top.reshape(cells.shape)
    return result


def _prompts_to_check(problem: Problem, stored: Progress) -> np.ndarray | None:
    """Stored prompts, from the shortest answer and prompt to the longest. None stands for all."""
    if problem.has_function:
        return None
    scorer = problem.scorer
    answer_lengths = np.count_nonzero(np.asarray(scorer.readout.weights), axis=(1, 2))
    order = np.lexsort((scorer.batch.lengths, answer_lengths))
    order = order[np.asarray(stored.done.any(0))[order]]
    return order[np.linspace(0, len(order) - 1, min(CHECKED_PROMPTS, len(order))).astype(int)]
