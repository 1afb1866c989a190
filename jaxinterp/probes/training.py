"""Training many linear probes on the same examples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxinterp.engine.jobs import MemoryNeed
from jaxinterp.errors import InputError, suggest
from jaxinterp.files.config_errors import check_ranges
from jaxinterp.interventions.arrays import is_named
from jaxinterp.nn.sharding import axis_size, split_work, to_host
from jaxinterp.probes.optimum import Features, optimum
from jaxinterp.probes.splits import split

# Training is short and gradients fade fast. With the usual b2 the first ones would freeze the rest.
_ADAM = optax.scale_by_adam(b2=0.9)
_CLASS_BUCKET = 64  # Adam's class counts are rounded up to this, so that tasks share a compile
_NEVER = -1e4  # the bias of a class that is not trained on
_BLOCK = 256  # examples that are copied at once, to sum or to predict them
_COPIES_ADVICE = (
    " Prompts that are the same up to the probed token stay on one side of the split. To score "
    "copies of what was trained on, pass groups=range(len(prompts))."
)

# `check_ranges` reads these annotations of `Settings` at run time.
Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options for training probes, which `ji.probes.scan` and `ji.probes.fit` take.

    By default each probe is trained to the optimum of its loss, by conjugate gradients. Give
    `steps` to follow a paper's optimizer, or to trade accuracy for time.

    Args:
        held_out: The share of the prompts that is kept for scoring. With 0, all are trained on.
        steps: Train by Adam with cosine decay for this many steps, and then stop.
        batch: The number of prompts or tokens in each Adam step.
        learning_rate: Adam's peak rate. The default is 0.5 over the square root of the number of
            features.
        l2: The weight of the penalty. `l2` times half the squared weights is added to the loss,
            which is summed over prompts or tokens. The loss is the cross-entropy, or half the
            squared error. At 0, classes that can be separated have no optimum, so the score
            depends on where training stops.
        control: Whether to train probes on shuffled labels too, which doubles the time.
        keep_weights: Give False to leave `weights` and `bias` out of the result.
        memory: The bytes of recorded values to hold at once. The probes in training may take as
            many again.
        seed: The seed of the split, the batches and the shuffled labels.

    Example:
        >>> model = ji.load("embedded")
        >>> a, b = np.divmod(np.random.default_rng(0).permutation(10_000)[:400], 100)
        >>> sums, is_large = [f"{x}+{y}=" for x, y in zip(a, b)], a + b >= 100
        >>> settings = ji.probes.Settings(keep_weights=False)
        >>> sorted(ji.probes.scan(model, sums, is_large, settings=settings))
        ['chance', 'prediction', 'score', 'shuffled', 'train_score']

    Notes:
        - For training, each feature is standardized by its mean and variance on the training
          prompts. 1% of the mean variance is added to the variance of each feature.
    """

    held_out: Share = 0.2
    steps: Count | None = None
    batch: Count = 256
    learning_rate: Positive | None = None
    l2: NonNegative = 1.0
    control: bool = True
    keep_weights: bool = True
    memory: Positive = 1e9
    seed: int = 0

    def __post_init__(self) -> None:
        check_ranges(self)


@dataclass(frozen=True)
class ProbeTask:
    labels: np.ndarray
    classes: np.ndarray | None
    y: np.ndarray  # class indices, or the numbers
    shuffled: np.ndarray
    train: np.ndarray
    test: np.ndarray
    batches: np.ndarray  # [step, batch], of examples in `train`, for Adam

    @property
    def outputs(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    def first_bias(self, outputs: int) -> Float[np.ndarray, " output"]:
        """Start from the classes' frequencies. Padding and unseen classes can then never win."""
        if self.classes is None:
            return np.zeros(1, np.float32)
        counts = np.bincount(self.y[self.train], minlength=outputs)
        return np.where(counts > 0, np.log(np.maximum(counts, 1)), _NEVER).astype(np.float32)

    def score(self, predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
        return score_of(predicted, y, regress=self.classes is None)


def score_of(predicted: np.ndarray, y: np.ndarray, *, regress: bool) -> np.ndarray:
    """R^2 or accuracy, along the last axis."""
    if regress:
        y = y.astype(np.float64)
        return 1 - np.square(predicted - y).mean(-1) / y.var()
    return (predicted == y).mean(-1)


def checked_values(x: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """One copy, in float32."""
    x = np.array(x, np.float32, order="C")
    if not np.isfinite([x.min(initial=0), x.max(initial=0)]).all():
        raise InputError("The values to probe hold NaN or infinity. Drop those prompts.")
    return x


def checked_labels(labels: Any, count: int, kind: str) -> np.ndarray:
    if kind not in ("classes", "regression"):
        raise InputError(f"Unknown kind {kind!r}. {suggest(kind, ['classes', 'regression'])}")
    labels = np.asarray(labels.unwrap("prompt") if is_named(labels) else labels)
    if labels.shape != (count,):
        raise InputError(f"labels has shape {labels.shape}. Give one for each of {count} prompts.")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"Label {np.argmin(np.isfinite(labels))} is not finite. Drop its prompt.")
    if kind == "regression":
        if labels.dtype.kind not in "biuf":
            raise InputError(f"Regression needs numbers, not {labels[0]!r}. Use kind='classes'.")
        return labels
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError("The labels have fractions, so are no classes. Use kind='regression'.")
    try:
        np.unique(labels)
    except TypeError:
        raise InputError("The labels mix types, such as text and None. Use one type.") from None
    return labels


def make_task(
    labels: Any,
    count: int,
    kind: str,
    settings: Settings,
    prompt_of: Int[np.ndarray, " example"] | None = None,
    copies: Int[np.ndarray, "example position"] | None = None,
) -> ProbeTask:
    """Split `count` examples, which are prompts, or tokens of the prompts in `prompt_of`.

    Examples with the same numbers in `copies` are not both trained on and scored.
    """
    labels = checked_labels(labels, count, kind)
    if kind == "regression":
        classes, y = None, labels.astype(np.float64)
    else:
        classes, y = np.unique(labels, return_inverse=True)
    rng = np.random.default_rng(settings.seed)
    copies = np.arange(count)[:, None] if copies is None else copies
    class_count = None if classes is None else len(classes)
    test, train = split(y, class_count, prompt_of, copies, settings.held_out, rng)
    has_copies = len(np.unique(copies, axis=0)) < count
    can_score = len(set(y[test])) >= (2 if classes is None else 1)
    if has_copies and classes is not None:
        can_score = bool(np.isin(y[test], y[train]).any())
    if len(set(y[train])) < 2 or (settings.held_out and not can_score):
        raise InputError(
            f"{len(train)} training and {len(test)} held-out "
            f"{'prompts' if prompt_of is None else 'tokens'} with {len(set(y))} distinct "
            "labels are too few to train and score a probe. Give more prompts or labels."
            + (_COPIES_ADVICE if has_copies else "")
        )
    shuffled = rng.permutation(y)
    if classes is not None:
        # Each side keeps its share of every class, so `chance` holds for the control too.
        shuffled[train], shuffled[test] = rng.permutation(y[train]), rng.permutation(y[test])
    batch, steps = min(settings.batch, len(train)), settings.steps or 0
    epochs = [rng.permutation(train) for _ in range(steps * batch // len(train) + 1)]
    batches = np.concatenate(epochs)[: steps * batch].reshape(-1, batch)
    return ProbeTask(labels, classes, y, shuffled, train, np.sort(test), batches)


def probe_need(task: ProbeTask, width: int) -> MemoryNeed:
    """What `fit_probes` takes for one probe. Its standardised values are the working set."""
    rows = max(task.batches.shape[1], min(_BLOCK, len(task.y)))
    floats = 5 * rows * (width + task.outputs) + 6 * width * task.outputs + 6 * len(task.y)
    return MemoryNeed(held=4 * floats, working=4 * len(task.y) * width)


def fit_probes(
    values: Sequence[Float[np.ndarray, "example feature"]],
    task: ProbeTask,
    settings: Settings,
    mesh: Mesh | None,
) -> dict[str, np.ndarray]:
    """Train and score a probe on each of `values`."""
    x, count = checked_values(values), len(task.train)
    mean = _total(block.astype(np.float64) for block in _blocks(x, task.train)) / count
    x -= mean
    variance = _total(map(np.square, _blocks(x, task.train))) / count
    # A feature that varies only by rounding must not be blown up: rounding follows the batches,
    # and so can give away the labels of sorted prompts.
    floor = (1e-2 * variance + 1e-7 * np.square(mean)).mean(-1, keepdims=True) + 1e-30
    scale = np.sqrt(variance + floor).astype(np.float32)
    x /= scale

    def predict(weights: np.ndarray, bias: np.ndarray, rows: np.ndarray) -> np.ndarray:
        outs = (block @ weights + bias[:, None] for block in _blocks(x, rows))
        return np.hstack([out[..., 0] if task.classes is None else out.argmax(-1) for out in outs])

    labellings = [task.y, task.shuffled] if settings.control and len(task.test) else [task.y]
    probes, *controls = _train(x, labellings, task, settings, mesh)
    out = {"train_score": task.score(predict(*probes, task.train), task.y[task.train])}
    if len(task.test):
        predicted = predict(*probes, task.test)
        out = {"score": task.score(predicted, task.y[task.test]), **out}
        for control in controls:
            out["shuffled"] = task.score(predict(*control, task.test), task.shuffled[task.test])
        out["prediction"] = predicted if task.classes is None else task.classes[predicted]
    if settings.keep_weights:
        weights = probes[0].swapaxes(1, 2) / scale
        bias = probes[1] - np.einsum("pcf,pf->pc", weights, mean[:, 0])
        pick = 0 if task.classes is None else slice(None)
        out |= {"weights": weights[:, pick], "bias": bias[:, pick]}
    return out


def _blocks(
    x: Float[np.ndarray, "probe example feature"], rows: Int[np.ndarray, " row"]
) -> Iterator[Float[np.ndarray, "probe block feature"]]:
    return (x[:, rows[first : first + _BLOCK]] for first in range(0, len(rows), _BLOCK))


def _total(
    blocks: Iterable[Float[np.ndarray, "probe block feature"]],
) -> Float[np.ndarray, "probe 1 feature"]:
    """The sum over examples, added one by one so that the blocks' size changes no rounding."""
    total: Any = 0
    for block in blocks:
        block[:, :1] += total
        total = block.sum(1, keepdims=True)
    return total


def _train(
    x: np.ndarray, ys: list[np.ndarray], task: ProbeTask, settings: Settings, mesh: Mesh | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Weights [probe, feature, output] and biases [probe, output] for each `y`, in its units."""
    centres, spreads = [0.0] * len(ys), [1.0] * len(ys)
    if task.classes is None:
        centres = [float(y[task.train].mean()) for y in ys]
        spreads = [float(y[task.train].std()) for y in ys]
        ys = [((y - centres[i]) / spreads[i]).astype(np.float32) for i, y in enumerate(ys)]
    if settings.steps is None:
        trained = _to_optimum(x, ys, task, settings.l2, mesh)
    else:
        trained = [_by_adam(x, y, task, settings, mesh) for y in ys]
    for (weights, bias), centre, spread in zip(trained, centres, spreads, strict=True):
        if task.classes is None:  # the labels' mean can dwarf what varies, as a timestamp's does
            weights, bias = weights * spread, bias.astype(np.float64) * spread + centre
        yield weights, bias


def _to_optimum(
    x: np.ndarray, ys: list[np.ndarray], task: ProbeTask, l2: float, mesh: Mesh | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    bias = task.first_bias(task.outputs)
    seen = np.flatnonzero(bias > _NEVER)
    found = np.zeros((len(ys), len(x), x.shape[2] + 1, task.outputs), np.float32)
    found[:, :, -1] = bias
    for probe, values in enumerate(x):
        features = Features(values[task.train], l2, mesh)
        for weights, y in zip(found[:, probe], ys, strict=True):
            labels = y[None, task.train]
            targets = labels if task.classes is None else labels == seen[:, None]
            weights[:, seen] = optimum(features, targets.astype(np.float32), bias[seen]).T
        del features  # or its copies of the values would outlive the making of the next
    return [(each[:, :-1], each[:, -1]) for each in found]


def _by_adam(
    x: np.ndarray, y: np.ndarray, task: ProbeTask, settings: Settings, mesh: Mesh | None
) -> tuple[np.ndarray, np.ndarray]:
    (probes, _, width), outputs, (steps, size) = x.shape, task.outputs, task.batches.shape
    padded = outputs if outputs < _CLASS_BUCKET else outputs + -outputs % _CLASS_BUCKET
    bias = np.tile(task.first_bias(padded), (probes, 1))
    params = jax.device_put((np.zeros((probes, width, padded), np.float32), bias))
    state, l2 = _start(params), np.float32(settings.l2 / len(task.train))
    peak = 0.5 / width**0.5 if settings.learning_rate is None else settings.learning_rate
    batches = np.pad(task.batches, ((0, 0), (0, -size % axis_size(mesh, "data"))))
    shares = (np.arange(batches.shape[1]) < size) / np.float32(size)
    for step, rows in enumerate(batches):
        rate = np.float32(peak * (1 + np.cos(np.pi * step / steps)) / 2)
        minibatch = x[:, rows], y[rows], shares
        params, state = _step(params, state, minibatch, rate, l2, task.classes is None, mesh)
    weights, bias = (to_host(mesh, part)[..., :outputs] for part in params)
    return weights, bias


Params = tuple[Float[Array, "*probe feature output"], Float[Array, "*probe output"]]
_start = jax.jit(_ADAM.init)


@jax.jit(static_argnames=("regress", "mesh"), donate_argnums=(0, 1))
def _step(
    params: Params,
    state: optax.OptState,
    minibatch: tuple[Float[Array, "probe batch feature"], Array, Float[Array, " batch"]],
    rate: Array,
    l2: Array,
    regress: bool,
    mesh: Mesh | None,
) -> tuple[Params, optax.OptState]:
    """One step of Adam for all probes.

    `minibatch` holds values, labels and each example's share of the loss, which is 0 for filler.
    """
    x, y, shares = minibatch
    x = split_work(mesh, jnp.swapaxes(x, 0, 1)).swapaxes(0, 1)

    def loss(probe: Params, x: Array) -> Array:
        weights, bias = probe
        out = jnp.matmul(x, weights, precision="highest") + bias
        if regress:
            errors = optax.l2_loss(out[:, 0], y)
        else:
            errors = optax.softmax_cross_entropy(out, jax.nn.one_hot(y, len(bias)))
        return (errors * shares).sum() + l2 * optax.l2_loss(weights).sum()

    updates, state = _ADAM.update(jax.vmap(jax.grad(loss))(params, x), state)
    return jax.tree.map(lambda p, update: p - rate * update, params, updates), state
