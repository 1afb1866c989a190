"""Choosing which examples a probe is trained on, and which it is scored on."""

import numpy as np
import pandas as pd
from jaxtyping import Int


def split(
    y: np.ndarray,
    classes: int | None,
    prompt_of: Int[np.ndarray, " example"] | None,
    copies: Int[np.ndarray, "example position"],
    share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Held-out and training examples. `classes` is their number, or None for regression."""
    if prompt_of is not None:
        groups = _same_prompts(prompt_of, copies[:, 0])
    else:
        groups = _groups(copies, y, classes or 2)
    _, firsts = np.unique(groups, return_index=True)
    held_out = round(len(firsts) * share)
    if classes is None or prompt_of is not None:
        sides = np.split(rng.permutation(len(firsts)), [held_out])
    else:
        sides = list(_split_by_class(y[firsts], held_out, rng))
    test, train = (_members(groups, side) for side in sides)
    if prompt_of is not None:
        # Prompts that begin alike have tokens that are copies, such as BOS.
        test, train = test[~np.isin(copies[test], copies[train])[:, 0]], np.sort(train)
    return test, train


def _groups(
    copies: Int[np.ndarray, "example position"], y: np.ndarray, classes: int
) -> Int[np.ndarray, " example"]:
    """Number the sets of prompts that stay on one side, in order of their first."""
    groups = np.unique(copies, axis=0, return_inverse=True)[1]
    for column in copies.T:
        # All positions share one split. If an early token decides the label, and each class has
        # several such tokens, a probe could know them by heart.
        distinct = len(set(column))
        decides = len(set(zip(column, y, strict=True))) == distinct
        if decides and 5 * classes <= distinct < len(set(groups)):
            groups = column
    # Where all prompts are alike, there is nothing to know by heart.
    return pd.factorize(groups)[0] if len(set(groups)) > 1 else np.arange(len(y))


def _same_prompts(
    prompt_of: Int[np.ndarray, " example"], copies: Int[np.ndarray, " example"]
) -> Int[np.ndarray, " example"]:
    """A prompt's tokens say much of each other, so stay together, and with the prompt's copies."""
    prompts = pd.Series(copies).groupby(prompt_of).agg(tuple)
    return pd.factorize(prompts)[0][prompts.index.get_indexer(prompt_of)]


def _members(groups: Int[np.ndarray, " example"], chosen: np.ndarray) -> np.ndarray:
    """The examples of some groups, in the order of those."""
    places = pd.Index(chosen).get_indexer(groups)
    return np.argsort(places, kind="stable")[(places < 0).sum() :]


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
