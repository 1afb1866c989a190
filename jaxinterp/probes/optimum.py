"""Training one linear probe to the optimum of its loss, by nonlinear conjugate gradients.

1. Find the directions in which the features vary most. A probe and its control share them.
2. Divide the gradient by an estimate of the loss's curvature: the features' variance along each
   of those directions, times each class's mean p(1 - p), plus the penalty.
3. Add a share of the last direction, by the rule of Polak and Ribiere.
4. Go to the least loss on that line. The logits are linear in the step's length, so this search
   needs no product with the features, and a step takes only two.

Only those two products are compiled, since compiling the rest takes longer than running it.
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

_MOST_STEPS, _MOST_TRIES = 20_000, 40  # of a descent, and of the search along one line
_DIRECTIONS = 64  # whose variance is found. All others are taken to vary as the least of these.
_MOST_ON_HOST = 10**5  # logits. Any more stay on the accelerator, if there is one.

Weights = Float[AnyArray, "output feature"]
Logits = Float[AnyArray, "output example"]


class Features(NamedTuple):
    """Centred values. A last feature is always 1, and its weight is the bias."""

    x: Float[Array, "example feature"]  # filled up to share out over a mesh
    l2: Float[AnyArray, " feature"]  # each one's penalty
    # The variances are summed over the examples. An error in them only slows the training.
    basis: Float[Array, "feature direction"]
    variances: Float[Array, " direction"]  # in rising order
    other_variances: Float[Array, " feature"]

    @classmethod
    def of(cls, x: np.ndarray, l2: float, mesh: Mesh | None) -> "Features":
        count, width = x.shape
        basis = np.random.default_rng(0).standard_normal((width, _DIRECTIONS), np.float32)
        for _ in range(2):
            basis = np.linalg.qr(x.T @ (x @ basis)).Q
        projected = x @ basis
        variances, rotation = np.linalg.eigh(projected.T @ projected)
        # Dividing by a smaller variance would blow up the gradient's rounding.
        variances = np.maximum(variances, 1e-4 * variances[-1])
        is_weight = np.arange(width + 1) < width
        basis = np.pad(basis @ rotation, ((0, 1), (0, 0)))
        spectrum = jax.device_put((basis, variances, np.where(is_weight, variances[0], count)))
        x = np.pad(x, ((0, -count % axis_size(mesh, "data")), (0, 1)), constant_values=1)
        return cls(_shared_out(mesh, x), np.float32(l2) * is_weight, *spectrum)


class _Point(NamedTuple):
    logits: Logits
    errors: Logits  # the loss's gradient in the logits
    p: Logits  # the probabilities, or 1 for regression


def optimum(features: Features, targets: Logits, bias: np.ndarray, mesh: Mesh | None) -> np.ndarray:
    """Train from `bias` alone. `targets` are one row of numbers, or classes in one-hot form."""
    xp, (outputs, count) = _array_module(targets.size), targets.shape
    targets, regress = xp.asarray(targets), outputs == 1

    def point_at(logits: Logits) -> _Point:
        if regress:
            return _Point(logits, logits - targets, xp.ones_like(logits))
        p = xp.exp(logits - logits.max(0))
        p /= p.sum(0)
        return _Point(logits, p - targets, p)

    def least_along(direction: Weights, start: _Point, slope: float) -> tuple[float, _Point]:
        change = xp.asarray(_logits(mesh, direction, features.x))[:, :count]
        along, squared = float(xp.vdot(pull, direction)), float(xp.vdot(direction, l2 * direction))
        point, length, low, high, flat = start, 0.0, -math.inf, math.inf, abs(slope) / 100
        for _ in range(_MOST_TRIES):
            if abs(slope) <= flat:
                break
            low, high = (length, high) if slope < 0 else (low, length)
            spread = change if regress else change - xp.einsum("oe,oe->e", point.p, change)
            curvature = float(xp.vdot(point.p * spread, spread)) + squared + 1e-30
            # Newton's step can overshoot, so it may go only half-way through the bracket.
            length -= math.copysign(min(abs(slope) / curvature, (high - low) / 2), slope)
            point = point_at(start.logits + length * change)
            slope = float(xp.vdot(point.errors, change)) + along + length * squared
        return length, point

    l2, point = features.l2, point_at(xp.asarray(bias[:, None].repeat(count, 1)))
    weights = np.pad(bias[:, None], ((0, 0), (len(l2) - 1, 0)))
    pull = direction = last_gradient = np.zeros_like(weights)  # `pull` is the penalty's gradient
    last_norm = last_gain = math.inf
    for step in range(1, _MOST_STEPS + 1):
        curvature = (point.p if regress else point.p * (1 - point.p)).mean(1, keepdims=True)
        gradient, scaled = map(xp.asarray, _gradient(mesh, features, point.errors, pull, curvature))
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
        # A descent that has taken many steps is slow, and has many more such gains to come.
        gain = abs(length * slope)
        if step * (gain + last_gain) < (1e-8 if regress else 5e-4) * loss:
            return np.asarray(weights)
        last_gradient, last_norm, last_gain = gradient, norm, gain
    raise InputError(
        f"A probe has not converged after {_MOST_STEPS:,} steps. Raise Settings(l2=), or give "
        "Settings(steps=) to stop early on purpose."
    )


def _array_module(logits: int) -> Any:
    return np if devices.current().is_cpu or logits <= _MOST_ON_HOST else jnp


_shared_out = jax.jit(split_work, static_argnums=0)


@jax.jit(static_argnums=0)
def _logits(mesh: Mesh | None, weights: Weights, x: Float[Array, "example feature"]) -> Array:
    return replicate(mesh, einsum("of,ef->oe", weights, x))


@jax.jit(static_argnums=0)
def _gradient(
    mesh: Mesh | None, features: Features, errors: Logits, pull: Weights, curvature: Array
) -> tuple[Array, Array]:
    """The gradient, and that over the loss's curvature as if all examples had the mean one."""
    x, l2, basis, variances, other_variances = features
    errors = jnp.pad(errors, ((0, 0), (0, len(x) - errors.shape[1])))
    gradient = replicate(mesh, einsum("oe,ef->of", errors, x) + pull)
    factors = 1 / (curvature * variances + l2[0] + 1e-12)
    along_basis = einsum("of,fd->od", gradient, basis) * (factors - factors[:, :1])
    scaled = gradient / (curvature * other_variances + l2 + 1e-12)
    scaled += einsum("od,fd->of", along_basis, basis)
    # Adding one number to every class's logit changes nothing, so that part is dropped.
    return gradient, replicate(mesh, scaled if len(scaled) == 1 else scaled - scaled.mean(0))
