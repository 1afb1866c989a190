"""Training one linear probe to the optimum of its loss, by nonlinear conjugate gradients.

1. Find the directions in which the features vary most. A probe and its control share them.
2. Divide the gradient by an estimate of the loss's curvature: the features' variance along each
   of those directions, times each class's mean p(1 - p), plus the penalty.
3. Add a share of the last direction, by the rule of Polak and Ribiere.
4. Go to the least loss on that line. The logits are linear in the step's length, so this search
   needs no product with the features, and a step takes only two.
5. Repeat from 2. If that goes on for long, find the directions again, counting each example by its
   p(1 - p). Those that are safely classified no longer shape the loss, however far out they lie.

Only the matrix products are compiled, since compiling the rest takes longer than running it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinterp.engine import devices
from jaxinterp.errors import InputError
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.products import einsum
from jaxinterp.nn.sharding import axis_size, replicate, split_work

_MOST_STEPS, _MOST_TRIES = 20_000, 60  # of a descent, and of the search along one line
_RENEWALS = (32, 128, 512, 2048, 8192)  # the steps at which the directions are found again
_DIRECTIONS = 64  # whose variance is found. All others are taken to vary as the least of these.
_MOST_ON_HOST = 10**5  # logits. Any more stay on the accelerator, if there is one.

Weights = Float[AnyArray, "output feature"]
Logits = Float[AnyArray, "output example"]
Rows = Float[Array, "row feature"]


class _Spectrum:
    """How the features vary, when each example has some share. An error here only costs steps."""

    def __init__(self, x: np.ndarray, shares: Float[np.ndarray, " example"]) -> None:
        mean = shares @ x
        x = x - mean
        x *= np.sqrt(len(x) * shares[:, None])
        basis = np.random.default_rng(0).standard_normal((len(mean), _DIRECTIONS), np.float32)
        for _ in range(2):
            basis = np.linalg.qr(x.T @ (x @ basis)).Q
        projected = x @ basis
        # These are summed over the examples, and come in rising order.
        variances, rotation = np.linalg.eigh(projected.T @ projected)
        # Dividing by a smaller variance would blow up the gradient's rounding.
        self.variances = np.maximum(variances, 1e-4 * variances[-1])
        self.others = np.append(np.full_like(mean, self.variances[0]), np.float32(len(x)))
        self.mean = np.pad(mean, (0, 1))
        self.basis = jax.device_put(np.pad((basis @ rotation).T, ((0, 0), (0, 1))))


class Features:
    """The values to train on. They gain a last feature that is always 1, for the bias."""

    def __init__(self, values: np.ndarray, l2: float, mesh: Mesh | None) -> None:
        count, width = values.shape
        self.values, self.mesh = values, mesh
        self.spectrum = _Spectrum(values, np.full(count, 1 / count, np.float32))
        self.is_bias = np.arange(width + 1) == width
        self.l2 = np.float32(l2) * ~self.is_bias  # each feature's penalty
        filler = -count % axis_size(mesh, "data")
        self.x = _shared_out(mesh, np.pad(values, ((0, filler), (0, 1)), constant_values=1))


class _Point(NamedTuple):
    logits: Logits
    errors: Logits  # the loss's gradient in the logits
    p: Logits  # the probabilities, or 1 for regression


def optimum(features: Features, targets: Logits, bias: np.ndarray) -> np.ndarray:
    """Train from `bias` alone. `targets` are one row of numbers, or classes in one-hot form."""
    xp, (outputs, count) = _array_module(targets.size), targets.shape
    targets, regress = xp.asarray(targets), outputs == 1
    x, l2, spectrum, mesh = features.x, features.l2, features.spectrum, features.mesh

    def point_at(logits: Logits) -> _Point:
        if regress:
            return _Point(logits, logits - targets, xp.ones_like(logits))
        p = xp.exp(logits - logits.max(0))
        p /= p.sum(0)
        return _Point(logits, p - targets, p)

    def divided(gradient: Weights, curvature: Float[AnyArray, "output 1"]) -> Weights:
        # With the features centred on their mean, the bias is independent of the weights.
        centred = gradient - gradient[:, -1:] * spectrum.mean
        factors = 1 / (curvature * spectrum.variances + l2[0] + 1e-12)
        along = xp.asarray(_project(mesh, centred, spectrum.basis)) * (factors - factors[:, :1])
        scaled = centred / (curvature * spectrum.others + (l2 + 1e-12))
        scaled += xp.asarray(_combine(mesh, along, spectrum.basis))
        scaled -= xp.einsum("of,f->o", scaled, spectrum.mean)[:, None] * features.is_bias
        # Adding one number to every class's logit changes nothing, so that part is dropped.
        return scaled if regress else scaled - scaled.mean(0)

    def least_along(direction: Weights, start: _Point, slope: float) -> tuple[float, _Point]:
        change = xp.asarray(_project(mesh, direction, x))[:, :count]
        along, squared = float(xp.vdot(pull, direction)), float(xp.vdot(direction, l2 * direction))
        # With no penalty, the loss may not curve at all.
        damping = 1e-9 * count * float(xp.vdot(direction, direction)) + 1e-30
        point, length, low, high, flat = start, 0.0, -math.inf, math.inf, abs(slope) / 100
        for _ in range(_MOST_TRIES):
            if abs(slope) <= flat:
                break
            low, high = (length, high) if slope < 0 else (low, length)
            spread = change if regress else change - xp.einsum("oe,oe->e", point.p, change)
            curvature = float(xp.vdot(point.p * spread, spread)) + squared + damping
            # Newton's step can overshoot, so it may go only half-way through the bracket.
            length -= math.copysign(min(abs(slope) / curvature, (high - low) / 2), slope)
            point = point_at(start.logits + length * change)
            slope = float(xp.vdot(point.errors, change)) + along + length * squared
        return length, point

    weights: Weights = np.outer(bias, features.is_bias)
    point = point_at(xp.asarray(bias[:, None].repeat(count, 1)))
    pull = direction = last_gradient = 0 * weights  # `pull` is the penalty's gradient
    last_norm, gains = math.inf, [math.inf]
    for step in range(1, _MOST_STEPS + 1):
        curvatures = point.p if regress else point.p * (1 - point.p)
        if step in _RENEWALS and not regress:
            shares = np.asarray(curvatures.sum(0)) + 1e-20
            spectrum, last_norm = _Spectrum(features.values, shares / shares.sum()), math.inf
        gradient = xp.asarray(_combine(mesh, point.errors, x)) + pull
        scaled = divided(gradient, curvatures.mean(1, keepdims=True))
        norm, overlap = float(xp.vdot(scaled, gradient)), float(xp.vdot(scaled, last_gradient))
        direction = scaled + max((norm - overlap) / (last_norm + 1e-30), 0) * direction
        slope = float(xp.vdot(gradient, direction))
        length, point = least_along(direction, point, slope)
        weights = weights + length * direction
        pull = l2 * weights
        if regress:
            loss = xp.vdot(point.errors, point.errors) / 2
        else:
            loss = -xp.log(xp.einsum("oe,oe->e", point.p, targets) + 1e-30).sum()
        loss += xp.vdot(weights, pull) / 2 + 1e-3 * count
        # The gain comes from the slope, which keeps its digits near the optimum, unlike the loss.
        # A descent that has taken many steps is slow and uneven, with many more gains to come.
        gains.append(abs(length * slope))
        if step * np.mean(gains[-2 - step // 8 :]) < (5e-9 if regress else 2e-4) * loss:
            # Outliers can hide gains until the first renewal, unless the penalty bounds them.
            is_bounded = xp.vdot(gradient, gradient) / 2 < 1e-4 * loss * l2[0]
            if regress or is_bounded or step > _RENEWALS[0]:
                return np.asarray(weights)
        last_gradient, last_norm = gradient, norm
    raise InputError(
        f"A probe has not converged after {_MOST_STEPS:,} steps. Raise Settings(l2=), or give "
        "Settings(steps=) to stop early on purpose."
    )


def _array_module(logits: int) -> Any:
    return np if devices.current().is_cpu or logits <= _MOST_ON_HOST else jnp


_shared_out = jax.jit(split_work, static_argnums=0)


@jax.jit(static_argnums=0)
def _project(mesh: Mesh | None, weights: Weights, rows: Rows) -> Float[Array, "output row"]:
    return replicate(mesh, einsum("of,rf->or", weights, rows))


@jax.jit(static_argnums=0)
def _combine(mesh: Mesh | None, amounts: Float[AnyArray, "output row"], rows: Rows) -> Weights:
    """Sum the rows, each times its amount. Those that only fill up a mesh have none."""
    amounts = jnp.pad(amounts, ((0, 0), (0, len(rows) - amounts.shape[1])))
    return replicate(mesh, einsum("or,rf->of", amounts, rows))
