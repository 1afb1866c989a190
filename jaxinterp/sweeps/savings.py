"""Which work a sweep can leave out, and how much is left."""

import numpy as np

from jaxinterp.engine import costs
from jaxinterp.engine.rank_one import input_matrices
from jaxinterp.sweeps.problem import Problem

# With fewer prompts a neuron's vector, which they share, costs about as much as it saves.
RANK_ONE_PROMPTS = 3


def flops(problem: Problem) -> tuple[float, float]:
    """The matrix FLOPs that the sweep needs, and those of one full pass for each cell."""
    spec, batch, cells = problem.network.spec, problem.scorer.batch, problem.cells
    matrix, layer = costs.matrix_flops(spec), costs.layer_flops(spec)
    keys_values, unembed = matrix["k"] + matrix["v"], 2 * spec.width * spec.vocab
    live = cells.live.any(1)
    entry = cells.entry[live].astype(float)
    slots = batch.columns - (0 * entry if problem.has_function else cells.start[live])
    scored = len(problem.scorer.columns)
    final = np.minimum(slots, scored)
    later = np.maximum(spec.layers - 2 - entry, 0) * slots * layer
    later += (entry < spec.layers - 1) * (slots * keys_values + final * (layer - keys_values))
    own = _entry_flops(problem) * np.where(entry < spec.layers - 1, slots, final)
    own *= (entry >= 0) & (entry < spec.layers)
    readout = scored * unembed * problem.scorer.needs_vocab
    if stays_rank_one(problem):
        shared = 1 - 1 / len(batch)
        first = sum(matrix[name] for name in input_matrices(spec))
        # The last layer computes only keys and values at the slots that are not scored.
        spared = np.where(entry < spec.layers - 2, slots, final) * (first - keys_values)
        later -= shared * (entry < spec.layers - 1) * (spared + slots * keys_values)
        is_log_prob = problem.scorer.readout.kind == "log_prob"
        readout = readout * (1 - shared * is_log_prob * (entry == spec.layers - 1))
    unedited = batch.columns * spec.layers * layer
    if problem.edit.edit.kind == "patch" and problem.edit.other is not None:
        unedited += (batch.width - shared_start(problem)) * spec.layers * layer
    needed = (later + own + readout).sum() + unedited
    plain = len(cells) * batch.columns * (spec.layers * layer + unembed)
    return float(needed * len(batch)), float(plain) * len(batch)


def shared_start(problem: Problem) -> int:
    """How many leading columns of the source prompts can be taken from the base run."""
    base, source = problem.scorer.batch, problem.edit.other
    if source is None or problem.edit.edit.kind != "patch" or source.width != base.width:
        return 0
    if problem.has_function or {"scores", "pattern"} & set(problem.edit.sites):
        return 0
    prompt = base.cut(base.width)
    same = ((prompt.tokens == source.tokens) & (prompt.positions == source.positions)).all(0)
    limit = min(int(np.append(same, False).argmin()), problem.background.first_column)
    limit = min(limit, base.width - 1)
    for columns in problem.edit.other_columns.values():
        needed = (columns >= 0) & (np.arange(base.width) >= problem.cells.start.min())
        limit = min(limit, columns[needed].min(initial=limit))
    return int(limit)


def known_sites(problem: Problem) -> tuple[str, ...]:
    """The sites whose base values let a tile's first stage begin at the edited site."""
    edited, parallel = problem.edit.sites, problem.network.spec.parallel
    if len(edited) > 1:
        return ()
    beside = ("mlp_out",) if parallel else ()
    return {
        "z": ("z", *beside),
        "head_out": ("z", *beside),
        "attn_out": ("attn_out", *beside),
        "resid_mid": ("resid_mid",),
        "mlp_pre": ("attn_out", "mlp_pre"),
        "mlp_post": ("attn_out", "mlp_post", *(["mlp_down"] if is_low_rank(problem) else [])),
        "mlp_out": ("attn_out", "mlp_out"),
        "resid_post": ("resid_post",),
    }.get(edited[0], ())


def is_low_rank(problem: Problem) -> bool:
    """Whether each cell changes one neuron, and so adds one row of the down projection."""
    edit, cells = problem.edit, problem.cells
    if edit.sites != ["mlp_post"] or not cells.sweeps("neuron") or edit.fns or edit.bases:
        return False
    return cells.sweeps("layer") or len(edit.region.stages["mlp_post"]) == 1


def stays_rank_one(problem: Problem) -> bool:
    """Whether a single neuron's change is still just that where the next norm reads the stream."""
    if not is_low_rank(problem) or problem.network.spec.wiring == "post_norm":
        return False
    between = {"mlp_out", "resid_post", "resid_pre", "final_norm"}
    if any(between & set(bound.sites) for bound in problem.background.edits):
        return False
    return len(problem.scorer.batch) >= RANK_ONE_PROMPTS and not problem.has_function


def _entry_flops(problem: Problem) -> int:
    matrix, known = costs.matrix_flops(problem.network.spec), known_sites(problem)
    skipped = {
        "z": "q k v",
        "attn_out": "q k v o",
        "resid_mid": "q k v o",
        "mlp_pre": "gate" if "gate" in matrix else "up",
        "mlp_post": "gate up",
        "mlp_down": "down",
        "mlp_out": "gate up down",
        "resid_post": " ".join(matrix),
    }
    gone = {name for site in known for name in skipped[site].split()}
    return sum(cost for name, cost in matrix.items() if name not in gone)
