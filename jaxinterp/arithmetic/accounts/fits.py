"""Least-squares fits of many neurons at once, each by a few terms of its own.

The activations are read once, for their products with the terms. All else works on those products,
at a cost that does not depend on the size of the grid.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxinterp.arithmetic.accounts.terms import Terms

Maps = Float[np.ndarray, "neuron prompt"]
Flags = Bool[np.ndarray, " prompt"]
Chosen = Bool[np.ndarray, "neuron term"]

NO_TERM = -1
_BLOCK = 256  # neurons at once
_SPANNED = 1e-9  # a term with less of its variance left than this adds nothing to the others


def neuron_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def r_squared(actual: Maps, fitted: Maps) -> Float[np.ndarray, " neuron"]:
    """The share of each neuron's variance that its fit explains. A constant neuron has NaN."""
    actual = actual.astype(np.float64)
    variance = actual.var(-1)
    return 1 - ((actual - fitted) ** 2).mean(-1) / np.where(variance > 0, variance, np.nan)


class Fitter:
    """Fits neurons by the terms of one dictionary, on the prompts that are not held out."""

    def __init__(self, terms: Terms, activation: Maps, held_out: Flags) -> None:
        self.terms, seen = terms, np.flatnonzero(~held_out)
        code, table = terms.code[seen], terms.table
        self.term_mean = code.mean(0) @ table
        squares = table.T @ ((code.T @ code) @ table) / len(seen)
        self.gram = squares - np.outer(self.term_mean, self.term_mean)
        # A term that is constant on these prompts is the intercept over again.
        self.varies = np.diag(self.gram) > _SPANNED * np.maximum(np.diag(squares), _SPANNED)
        self.mean = np.empty(len(activation))
        self.covariance = np.empty((len(activation), len(terms)))
        for block in neuron_blocks(len(activation)):
            values = activation[block][:, seen].astype(np.float64)
            self.mean[block] = values.mean(1)
            by_level = code.T @ (values.T - self.mean[block])
            self.covariance[block] = by_level.T @ table / len(seen)

    def fit(self, chosen: Chosen, prompts: np.ndarray | slice = slice(None)) -> Maps:
        """Fit each neuron by an intercept and its chosen terms, and give the fit on `prompts`.

        With no term, the fit is the neuron's mean.
        """
        chosen = chosen & self.varies
        weights = np.zeros(chosen.shape)
        for block in neuron_blocks(len(chosen)):
            # Each neuron's terms come first, and the rest of its row is padding with no weight.
            own = np.argsort(~chosen[block], axis=1, kind="stable")[:, : chosen[block].sum(1).max()]
            real = np.take_along_axis(chosen[block], own, 1)
            gram = self.gram[own[:, :, None], own[:, None]] * (real[:, :, None] & real[:, None])
            # Heuristics are often sums of others. A trace of ridge shares the weight among them.
            diagonal = np.arange(own.shape[1])
            gram[:, diagonal, diagonal] += np.where(real, _SPANNED * self.gram[own, own], 1)
            wanted = np.take_along_axis(self.covariance[block], own, 1) * real
            solved = np.linalg.solve(gram, wanted[..., None])[..., 0]
            np.put_along_axis(weights[block], own, solved, 1)
        by_level, intercept = self.terms.table @ weights.T, self.mean - weights @ self.term_mean
        return (self.terms.code[prompts] @ by_level + intercept).T

    def ranked(self, count: int, allowed: Chosen | None = None) -> Int[np.ndarray, "neuron step"]:
        """Each neuron's best terms, chosen greedily: the next is the one that helps the fit most.

        A neuron that runs out of useful terms has `NO_TERM` from there on.
        """
        usable = np.broadcast_to(self.varies, self.covariance.shape)
        usable = usable if allowed is None else usable & allowed
        order = np.full((len(usable), count), NO_TERM)
        if len(self.terms):
            for block in neuron_blocks(len(order)):
                order[block] = self._select(self.covariance[block], usable[block], count)
        return order

    def fit_ranked(self, order: np.ndarray, prompts: np.ndarray | slice = slice(None)) -> Maps:
        """Fit each neuron by its terms in `order`, which is [neuron, step] as from `ranked`."""
        return self.fit((order[:, :, None] == np.arange(len(self.terms))).any(1), prompts)

    def _select(
        self, covariance: Float[np.ndarray, "neuron term"], usable: Chosen, count: int
    ) -> Int[np.ndarray, "neuron step"]:
        """Gram-Schmidt for each neuron: a chosen term is projected out of all other terms."""
        neurons, whole = np.arange(len(covariance)), np.diag(self.gram)
        covariance, variance = covariance.copy(), np.tile(whole, (len(neurons), 1))
        directions = np.zeros((len(neurons), count, len(whole)))  # each one's product with a term
        order = np.empty((len(neurons), count), int)
        for step in range(count):
            fresh = usable & (variance > _SPANNED * whole)
            gain = np.divide(covariance**2, variance, out=np.zeros(fresh.shape), where=fresh)
            term = gain.argmax(1)
            helps = gain[neurons, term] > 0
            order[:, step] = np.where(helps, term, NO_TERM)
            length = np.sqrt(np.where(helps, variance[neurons, term], np.inf))[:, None]
            earlier = np.einsum(
                "ns,nst->nt", directions[neurons, :step, term], directions[:, :step]
            )
            direction = directions[:, step] = (self.gram[term] - earlier) / length
            covariance -= direction * covariance[neurons, term, None] / length
            variance -= direction**2
        return order


def explained_by_each(
    terms: Terms, activation: Maps, held_out: Flags
) -> Float[np.ndarray, "neuron term"]:
    """The held-out R² of each neuron's fit by each term alone."""
    seen, unseen = (Fitter(terms, activation, flags) for flags in (held_out, ~held_out))
    slope = seen.covariance / np.where(seen.varies, np.diag(seen.gram), np.inf)
    offset = (unseen.mean - seen.mean)[:, None] - slope * (unseen.term_mean - seen.term_mean)
    explained = 2 * slope * unseen.covariance - slope**2 * np.diag(unseen.gram) - offset**2
    variance = np.concatenate(
        [
            activation[block][:, held_out].astype(np.float64).var(1)
            for block in neuron_blocks(len(activation))
        ]
    )
    return explained / np.where(variance > 0, variance, np.nan)[:, None]
