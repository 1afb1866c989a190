"""Splitting the prompts, and training many linear probes at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinterp.arrays import is_named
from jaxinterp.engine.jobs import Need
from jaxinterp.errors import InputError, suggest
from jaxinterp.nn.sharding import axis_size, split_work, to_host

# Training is short and gradients fade fast. With the usual b2 the first ones would freeze the rest.
_ADAM = optax.scale_by_adam(b2=0.9)
_CLASS_BUCKET = 64  # class counts are rounded up to this, so that similar tasks share a compile
_BLOCK = 256  # examples that are copied at once, to sum or to predict them


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How probes are trained: by Adam with cosine decay, on standardised features."""

    held_out: float = 0.2  # share of the prompts kept for scoring; 0 trains on them all
    steps: int = 100
    batch: int = 256
    learning_rate: float | None = None  # None is 0.5 / sqrt(features)
    l2: float = 1.0  # times half the squared weights, added to the loss summed over prompts
    control: bool = True  # also train on shuffled labels
    keep_weights: bool = True
    memory: float = 1e9  # bytes for recorded values, and again for the probes in training
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.held_out < 1:
            raise InputError(f"held_out is {self.held_out}. Give a share between 0 and 1.")
        if not self.l2 >= 0:
            raise InputError(f"l2 is {self.l2}. Give 0 or more.")
        for name in ("steps", "batch", "learning_rate", "memory"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise InputError(f"{name} is {value}. Give a number above 0.")


@dataclass(frozen=True)
class Task:
    labels: np.ndarray
    classes: np.ndarray | None
    y: np.ndarray  # class indices, or the numbers
    shuffled: np.ndarray
    train: np.ndarray
    test: np.ndarray
    batches: np.ndarray  # [step, batch], of examples in `train`

    @property
    def outputs(self) -> int:
        return 1 if self.classes is None else len(self.classes)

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
) -> Task:
    """Split `count` examples, which are prompts, or tokens of the prompts in `prompt_of`."""
    labels = checked_labels(labels, count, kind)
    if kind == "regression":
        classes, y = None, labels.astype(np.float64)
    else:
        classes, y = np.unique(labels, return_inverse=True)
    rng = np.random.default_rng(settings.seed)
    held_out = round(count * settings.held_out)
    if prompt_of is not None:
        test, train = _split_by_prompt(prompt_of, settings.held_out, rng)
    elif classes is None:
        test, train = np.split(rng.permutation(count), [held_out])
    else:
        test, train = _split_by_class(y, held_out, rng)
    can_score = len(set(y[test])) >= (2 if classes is None else 1)
    if len(set(y[train])) < 2 or (settings.held_out and not can_score):
        raise InputError(
            f"{len(train)} training and {len(test)} held-out "
            f"{'prompts' if prompt_of is None else 'tokens'} with {len(set(y))} distinct "
            "labels are too few to train and score a probe. Give more prompts or labels."
        )
    shuffled = rng.permutation(y)
    if classes is not None:
        # Each side keeps its share of every class, so `chance` holds for the control too.
        shuffled[train], shuffled[test] = rng.permutation(y[train]), rng.permutation(y[test])
    batch = min(settings.batch, len(train))
    epochs = [rng.permutation(train) for _ in range(settings.steps * batch // len(train) + 1)]
    batches = np.concatenate(epochs)[: settings.steps * batch].reshape(-1, batch)
    return Task(labels, classes, y, shuffled, train, np.sort(test), batches)


def _split_by_prompt(
    prompt_of: Int[np.ndarray, " example"], share: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Held-out and training tokens. A prompt's tokens say much of each other, so stay together."""
    prompts = rng.permutation(np.unique(prompt_of))
    is_held_out = np.isin(prompt_of, prompts[: round(len(prompts) * share)])
    return np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out)


def _split_by_class(
    y: np.ndarray, held_out: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Held-out and training prompts, with each class's share of the first right to within one.

    The prompts are lined up by class and taken at even steps, so each is as likely to be held out
    as any other, however rare its class.
    """
    shuffled = rng.permutation(len(y))
    class_order = rng.permutation(y.max() + 1)
    lined_up = shuffled[np.argsort(class_order[y[shuffled]], kind="stable")]
    steps = (np.arange(held_out) * len(y) + rng.integers(len(y))) // max(held_out, 1)
    return lined_up[steps], np.delete(lined_up, steps)


def probe_need(task: Task, width: int) -> Need:
    """What `fit_probes` takes for one probe. Its standardised values are the working set."""
    rows = max(task.batches.shape[1], min(_BLOCK, len(task.y)))
    floats = 5 * rows * (width + task.outputs) + 6 * width * task.outputs + 6 * len(task.y)
    return Need(held=4 * floats, working=4 * len(task.y) * width)


def fit_probes(
    values: Sequence[Float[np.ndarray, "example feature"]],
    task: Task,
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

    probes = _train(x, task.y, task, settings, mesh)
    out = {"train_score": task.score(predict(*probes, task.train), task.y[task.train])}
    if len(task.test):
        predicted = predict(*probes, task.test)
        out = {"score": task.score(predicted, task.y[task.test]), **out}
        if settings.control:
            control = _train(x, task.shuffled, task, settings, mesh)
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
    x: np.ndarray, y: np.ndarray, task: Task, settings: Settings, mesh: Mesh | None
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [probe, feature, output] and biases [probe, output], in the units of `y`."""
    probes, _, width = x.shape
    outputs, regress = task.outputs, task.classes is None
    padded = outputs if outputs < _CLASS_BUCKET else outputs + -outputs % _CLASS_BUCKET
    bias = np.zeros((probes, padded), np.float32)
    centre, spread = 0.0, 1.0
    if regress:
        centre, spread = float(y[task.train].mean()), float(y[task.train].std())
        y = ((y - centre) / spread).astype(np.float32)
    else:
        # Start from the classes' frequencies. Padding and unseen classes can then never win.
        counts = np.bincount(y[task.train], minlength=padded)
        bias[:] = np.where(counts > 0, np.log(np.maximum(counts, 1)), -1e4)
    params = jax.device_put((np.zeros((probes, width, padded), np.float32), bias))
    state = _start(params)
    peak = 0.5 / width**0.5 if settings.learning_rate is None else settings.learning_rate
    l2 = np.float32(settings.l2 / len(task.train))
    for step, rows in enumerate(task.batches):
        rate = np.float32(peak * (1 + np.cos(np.pi * step / settings.steps)) / 2)
        padded_rows = np.pad(rows, (0, -len(rows) % axis_size(mesh, "data")))
        shares = (np.arange(len(padded_rows)) < len(rows)) / np.float32(len(rows))
        minibatch = x[:, padded_rows], y[padded_rows], shares.astype(np.float32)
        params, state = _step(params, state, minibatch, rate, l2, regress, mesh)
    weights, bias = (to_host(mesh, p)[..., :outputs] for p in params)
    return weights * spread, bias * spread + centre


Params = tuple[Float[Array, "probe feature output"], Float[Array, "probe output"]]
_start = jax.jit(_ADAM.init)


@partial(jax.jit, static_argnames=("regress", "mesh"), donate_argnums=(0, 1))
def _step(
    params: Params,
    state: optax.OptState,
    minibatch: tuple[Float[Array, "probe batch feature"], Array, Float[Array, " batch"]],
    rate: Array,
    l2: Array,
    regress: bool,
    mesh: Mesh | None,
) -> tuple[Params, optax.OptState]:
    """`minibatch` holds values, labels and each example's share of the loss: 0 if it is filler."""
    x, y, shares = minibatch
    x = split_work(mesh, x.swapaxes(0, 1)).swapaxes(0, 1)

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
