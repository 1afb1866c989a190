"""The dictionaries from which an account takes its terms: indicators of heuristics, and waves.

Nearly every term is a function of one number. So a dictionary is kept as a sparse one-hot code of
each prompt's numbers, times a small table, and never as a [prompt, term] matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg, sparse

from jaxinterp.arithmetic.grid import Grid
from jaxinterp.arithmetic.heuristics import NUMBERS

PERIOD = 200  # of the longest wave
_PHASES = 4  # an eighth of a turn apart. A negative weight gives the other four.


@dataclass(frozen=True, eq=False)
class Terms:
    """`code @ table` is each term's value on each prompt."""

    code: sparse.csr_array  # [prompt, level]
    table: Float[np.ndarray, "level term"]

    def __len__(self) -> int:
        return self.table.shape[1]


def one_hot(columns: Sequence[Int[np.ndarray, " prompt"]]) -> sparse.csr_array:
    """Code the columns as [prompt, level], with a level for each value of each, in rising order."""
    blocks = []
    for column in columns:
        levels, level = np.unique(column, return_inverse=True)
        blocks.append(sparse.eye_array(len(levels), format="csr")[level])
    return sparse.hstack(blocks, format="csr")


def indicators(grid: Grid, holds: Bool[np.ndarray, "heuristic prompt"]) -> Terms:
    """Make a term for each heuristic: 1 where it holds, and 0 elsewhere."""
    numbers = [getattr(grid, name) for name in NUMBERS]
    left, tables = np.ones(len(holds), bool), []
    for number in numbers:
        _, first, level = np.unique(number, return_index=True, return_inverse=True)
        by_level = holds[:, first]
        reads_it_alone = left & (by_level[:, level] == holds).all(1)
        tables.append(by_level.T & reads_it_alone)
        left &= ~reads_it_alone
    # A condition on several numbers is a level of its own.
    tables.append(np.flatnonzero(left)[:, None] == np.arange(len(holds)))
    code = sparse.hstack([one_hot(numbers), sparse.csr_array(holds[left].T)], format="csr")
    return Terms(code, np.vstack(tables).astype(np.float64))


def waves(grid: Grid, period: int = PERIOD) -> Terms:
    """Make the terms x and cos(2 pi k x / period + p pi / 4), for x in op1, op2 and the result."""
    numbers = [getattr(grid, name) for name in NUMBERS]
    turns, phases = _frequencies(period)
    tables = []
    for number in numbers:
        x = np.unique(number)[:, None]
        angle = 2 * np.pi * turns * x / period + np.pi * phases / _PHASES
        tables.append(np.hstack([x / period, np.cos(angle)]))
    return Terms(one_hot(numbers), linalg.block_diag(*tables))


def wave_names(period: int = PERIOD) -> list[str]:
    """Name each term of `waves`. Phases are left out, so names repeat."""
    turns, _ = _frequencies(period)
    shapes = ["linear", *(f"period {period / k:.3g}" for k in turns)]
    return [f"{number}: {shape}" for number in NUMBERS for shape in shapes]


def _frequencies(period: int) -> tuple[Int[np.ndarray, " wave"], Int[np.ndarray, " wave"]]:
    """List each wave's k and p. On whole numbers, a wave of period 2 has only one phase."""
    turns, phases = np.divmod(np.arange(_PHASES, _PHASES * (period // 2 + 1)), _PHASES)
    kept = (2 * turns < period) | (phases == 0)
    return turns[kept], phases[kept]
