"""Which work a sweep can leave out, and how much is left."""

import numpy as np
from jaxtyping import Bool

from jaxinterp.interventions import sites
from jaxinterp.nn.outline import outline
from jaxinterp.sweeps.problem import Problem

# With fewer prompts a neuron's vector, which they share, costs about as much as it saves.
RANK_ONE_PROMPTS = 3


def flops(problem: Problem, live: Bool[np.ndarray, " cell"] | None = None) -> tuple[float, float]:
    """The matrix FLOPs that the sweep needs, and those of one full pass for each cell.

    `live` has the cells that had to be computed, if a run has found some to be idle.
    """
    spec, batch, cells = problem.network.spec, problem.scorer.batch, problem.cells
    block = outline(spec).block
    keys_values, rest = block.flops()
    tapped = problem.tapped
    layer, unembed = keys_values + rest, 2 * spec.width * spec.vocab
    if live is None:
        live = np.asarray(cells.live.any(1))
    entry, slots = cells.entry[live].astype(float), batch.columns - cells.start[live].astype(float)
    if problem.has_function:
        slots[:] = batch.columns
    scored = len(problem.scorer.columns)
    # At the slots that are not scored, the last layer computes only keys and values.
    final, before_last = np.minimum(slots, scored), entry < spec.layers - 1
    later = np.maximum(spec.layers - 2 - entry, 0) * slots * layer
    later += before_last * (slots * keys_values + final * rest)
    own = sum(block.flops(known_points(problem))) * np.where(before_last, slots, final)
    own *= (entry >= 0) & (entry < spec.layers)
    readout = scored * unembed * problem.scorer.needs_vocab
    if stays_rank_one(problem):
        shared = 1 - 1 / len(batch)
        first = sum(linear.flops for _, linear in block.input_readers)
        spared = np.where(entry < spec.layers - 2, slots, final) * (first - keys_values)
        later -= shared * before_last * (spared + slots * keys_values)
        is_log_prob = problem.scorer.readout.kind == "log_prob"
        readout = readout * (1 - shared * is_log_prob * (entry == spec.layers - 1))
    unedited = batch.columns * spec.layers * layer
    if problem.edit.edit.kind == "patch" and problem.edit.other is not None:
        unedited += (batch.width - shared_start(problem)) * spec.layers * layer
    encoders = (2 * each.inputs * each.size for each in spec.dictionaries if each.name in tapped)
    unedited += batch.columns * sum(encoders)
    needed = (later + own + readout).sum() + unedited
    plain = len(cells) * batch.columns * (spec.layers * layer + unembed)
    return float(needed * len(batch)), float(plain) * len(batch)


def first_column(problem: Problem) -> int:
    """The first column that any cell computes or that the metric reads."""
    if problem.has_function:
        return 0
    return int(min(problem.cells.start.min(), problem.scorer.columns[0]))


def extent(problem: Problem, length: int) -> tuple[int, int]:
    """The columns of a prompt of so many tokens, and how many lie from `first_column` on."""
    batch = problem.scorer.batch
    columns = length + batch.columns - batch.width
    return columns, min(columns, batch.columns - first_column(problem))


def shared_start(problem: Problem) -> int:
    """How many leading columns of the source prompts can be taken from the base run."""
    base, source = problem.scorer.batch, problem.edit.other
    if source is None or problem.edit.edit.kind != "patch" or source.width != base.width:
        return 0
    if problem.has_function or any(map(sites.has_keys, problem.edit.sites)):
        return 0
    prompt = base.cut(base.width)
    same = ((prompt.tokens == source.tokens) & (prompt.positions == source.positions)).all(0)
    limit = min(int(np.append(same, False).argmin()), problem.background.first_column)
    limit = min(limit, base.width - 1)
    for columns in problem.edit.other_columns.values():
        needed = (columns >= 0) & (np.arange(base.width) >= problem.cells.start.min())
        limit = min(limit, columns[needed].min(initial=limit))
    return int(limit)


def known_points(problem: Problem) -> tuple[str, ...]:
    """The points whose unedited values let a tile's first stage begin at the edited site."""
    if len(problem.edit.sites) > 1:
        return ()
    block = outline(problem.network.spec).block
    points = block.resume_points(problem.edit.sites[0], one_unit=edits_one_neuron(problem))
    return tuple(point for point in points if point not in problem.rewritten)


def may_be_idle(problem: Problem) -> bool:
    """Whether its cells edit only features, in a way that can leave one that is off as it is."""
    dictionaries = outline(problem.network.spec).attached
    if problem.has_function or problem.edit.edit.kind in ("add", "noise"):
        return False
    return all(site in dictionaries for site in problem.edit.sites)


def edits_one_neuron(problem: Problem) -> bool:
    """Whether each cell changes one neuron or feature, and so adds one row of a matrix."""
    edit, cells = problem.edit, problem.cells
    if len(edit.sites) > 1 or cells.unit_axis in (None, "head") or edit.fns or edit.bases:
        return False
    (site,), written = edit.sites, _written(problem)
    if written is None or written in problem.rewritten:
        return False
    if site != "mlp_post" and written in problem.background.sites:
        return False  # a transcoder writes before that edit, and the row would be added after it
    if edit.edit.kind == "noise":  # which is drawn a whole token at a time
        return False
    return cells.sweeps("layer") or len(edit.region.stages[site]) == 1


def _written(problem: Problem) -> str | None:
    """The point through which a neuron or feature of the edit's one site acts linearly."""
    (site,) = problem.edit.sites
    if (coder := outline(problem.network.spec).block.coder(site)) is not None:
        return coder.coding.writes
    return site if site == "mlp_post" else None


def stays_rank_one(problem: Problem) -> bool:
    """Whether a single neuron's change is still just that where the next matrices read it."""
    declared = outline(problem.network.spec)
    on_the_way = declared.block.rank_one_sites
    if on_the_way is None or not edits_one_neuron(problem):
        return False
    if problem.edit.sites != ["mlp_post"] and _written(problem) not in ("mlp_out", "resid_post"):
        return False
    if {*on_the_way, "final_norm", *declared.attached} & problem.background.sites:
        return False
    return len(problem.scorer.batch) >= RANK_ONE_PROMPTS and not problem.has_function
