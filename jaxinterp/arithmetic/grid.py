"""The grid of problems of one operator, its tokens, and its one-token tasks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxinterp.arithmetic.settings import OPERATORS, PromptSettings
from jaxinterp.errors import InputError, suggest
from jaxinterp.eval.operations import OPERATIONS

WHOLE = "result"  # the only place where every number is one token
DIGITS_AFTER = {WHOLE: 0, "units": 0, "tens": 1, "hundreds": 2, "thousands": 3}
ROLES = ("op1", "operator", "op2", "equals")


@dataclass(frozen=True, eq=False)
class Grid:
    """Problems as numbers. An index into these arrays is called a row."""

    operator: str
    op1: np.ndarray
    op2: np.ndarray

    def __post_init__(self) -> None:
        if self.operator not in OPERATORS:
            raise InputError(f"No operator {self.operator!r}. {suggest(self.operator, OPERATORS)}")

    @cached_property
    def result(self) -> np.ndarray:
        return OPERATIONS[self.operator](self.op1, self.op2)

    @property
    def commonest(self) -> float:
        """The accuracy of always giving the commonest result."""
        return float(np.bincount(self.result).max() / len(self))

    def __len__(self) -> int:
        return len(self.op1)

    def __getitem__(self, rows: np.ndarray) -> "Grid":
        return Grid(self.operator, self.op1[rows], self.op2[rows])

    def text(self, row: int) -> str:
        return f"{self.op1[row]} {self.operator} {self.op2[row]} = {self.result[row]}"

    def coords(self) -> dict[str, tuple[str, np.ndarray]]:
        return {name: ("prompt", getattr(self, name)) for name in ("op1", "op2", "result")}


def make_grid(operator: str, settings: PromptSettings) -> Grid:
    """Every problem within the limits, sorted so that neighbours share their first tokens."""
    operands = np.arange(settings.min_operand, settings.max_operand + 1)
    grid = Grid(operator, np.repeat(operands, len(operands)), np.tile(operands, len(operands)))
    if operator == "/":
        grid = grid[grid.op2 != 0]
    return grid[(settings.min_result <= grid.result) & (grid.result <= settings.max_result)]


def find_problem(text: str, grids: dict[str, Grid]) -> tuple[str, int]:
    """The operator and row of a problem such as `45+32`."""
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*([-+*/])\s*([0-9]{1,9})\s*=?\s*", text)
    if found and found[2] in grids:
        grid = grids[found[2]]
        rows = np.flatnonzero((grid.op1 == int(found[1])) & (grid.op2 == int(found[3])))
        if len(rows):
            return found[2], int(rows[0])
    raise InputError(
        f"report.explain is {text!r}, which is not on the grid. Write a problem such as '45+32', "
        "with an operator, operands and a result that the config allows."
    )


@dataclass(frozen=True, eq=False)
class Tokens:
    """A grid as one tokenizer reads it."""

    grid: Grid
    ids: list[list[int]]  # each prompt with its answer
    marks: np.ndarray  # [row, 5]: the last token of each role, then the answer's first
    split: bool  # numbers are written digit by digit
    trivial: np.ndarray  # [row]: too easy to patch or probe on

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(ids) for ids in self.ids], int)

    @property
    def answer_lengths(self) -> np.ndarray:
        return self.lengths - self.marks[:, -1]

    def tasks(self, places: Iterable[str]) -> list["PlaceTask"]:
        """One task for each place that some answer has."""
        tasks = [PlaceTask(self, place) for place in (places if self.split else [WHOLE])]
        return [task for task in tasks if len(task.rows)]


def read_grid(grid: Grid, settings: PromptSettings, tokenizer: Any) -> Tokens:
    """`tokenize`, by all the settings."""
    tokens = tokenize(grid, settings.template, tokenizer, bos=settings.bos)
    small = np.minimum(grid.op1, grid.op2) <= settings.operands_above
    return replace(tokens, trivial=small | (grid.result <= settings.results_above))


def tokenize(grid: Grid, template: str, tokenizer: Any, *, bos: bool = False) -> Tokens:
    if tokenizer is None:
        raise InputError("The model has no tokenizer. Add its tokenizer files to its folder.")
    template += " " if template.endswith(" =") else ""
    lead, first, second, tail = (
        part.format() for part in re.split(r"\{op1\}|\{operator\}|\{op2\}", template)
    )

    def pieces(a: int, b: int, result: int) -> list[str]:
        equals = tail.rstrip()
        gap = tail[len(equals) :]
        return [f"{lead}{a}", first + grid.operator, f"{second}{b}", equals, gap, str(result)]

    # The extra problem at the end shows whether this tokenizer splits numbers.
    numbers = zip(grid.op1.tolist(), grid.op2.tolist(), grid.result.tolist(), strict=True)
    problems = [pieces(*problem) for problem in (*numbers, (10, 2, 12))]
    texts = ["".join(problem) for problem in problems]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
    start = _leading_tokens(tokenizer, texts[-1], encoded["input_ids"][-1], bos)
    ends = np.cumsum([[len(piece) for piece in problem] for problem in problems], axis=1)
    # The last character of each role, then the first of the answer.
    characters = (ends[:, :5] - [1, 1, 1, 1, 0]).tolist()
    marks = [
        [encoding.char_to_token(character) for character in wanted]
        for encoding, wanted in zip(encoded.encodings, characters, strict=True)
    ]
    for text, ids, mark in zip(texts, encoded["input_ids"], marks, strict=True):
        if None in mark or not mark[0] < mark[1] < mark[2] < mark[3] < mark[4]:
            raise InputError(
                f"The tokenizer reads {text!r} as {tokenizer.convert_ids_to_tokens(ids)}, which "
                "does not keep numbers and signs apart. Change prompts.template."
            )
    *ids, probe = [start + row for row in encoded["input_ids"]]
    table = np.array(marks) + len(start)
    split = bool(len(probe) - table[-1, -1] > 1)
    tokens = Tokens(grid, ids, table[:-1], split, trivial=np.zeros(len(grid), bool))
    _check_answers(tokens, texts, tokenizer)
    return tokens


def _leading_tokens(tokenizer: Any, text: str, bare: list[int], wanted: bool) -> list[int]:
    """The tokenizer's BOS, if it is wanted or the tokenizer adds it, and the template has none."""
    bos = tokenizer.bos_token_id
    wanted = wanted or tokenizer(text)["input_ids"][0] == bos
    return [bos] if wanted and bos not in (None, bare[0]) else []


def _check_answers(tokens: Tokens, texts: list[str], tokenizer: Any) -> None:
    result = tokens.grid.result
    wanted = np.char.str_len(result.astype(str)) if tokens.split else 1
    odd = np.flatnonzero(tokens.answer_lengths != wanted)
    if len(odd):
        row = odd[result[odd].argmin()]
        raise InputError(
            f"The result {result[row]} is {tokens.answer_lengths[row]} tokens. Every result must "
            f"be one token, or one token per digit. Set prompts.max_result below {result[row]}."
        )
    unknown = tokenizer.unk_token_id
    if unknown is not None and unknown not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        for text, ids in zip(texts, tokens.ids, strict=False):
            if unknown in ids:
                raise InputError(
                    f"The tokenizer has no token for part of {text!r}. Change prompts.template, "
                    "or lower prompts.max_operand and prompts.max_result."
                )


@dataclass(frozen=True, eq=False)
class PlaceTask:
    """Predicting one token of the answer, given the prompt and the answer's earlier digits."""

    tokens: Tokens
    place: str

    @property
    def grid(self) -> Grid:
        return self.tokens.grid

    @property
    def name(self) -> str:
        operator = OPERATORS[self.grid.operator]
        return operator if self.place == WHOLE else f"{operator}-{self.place}"

    @cached_property
    def rows(self) -> np.ndarray:
        """The problems whose answer has this place."""
        return np.flatnonzero(self.tokens.answer_lengths > DIGITS_AFTER[self.place])

    def prompts(self, rows: np.ndarray) -> list[list[int]]:
        return [self.tokens.ids[row][: -1 - DIGITS_AFTER[self.place]] for row in rows]

    def answers(self, rows: np.ndarray) -> list[int]:
        return [self.tokens.ids[row][-1 - DIGITS_AFTER[self.place]] for row in rows]

    def values(self, rows: np.ndarray) -> np.ndarray:
        """The numbers that the answer tokens stand for."""
        result = self.grid.result[rows]
        return result if self.place == WHOLE else result // 10 ** DIGITS_AFTER[self.place] % 10

    def _earlier(self, rows: np.ndarray) -> np.ndarray:
        if self.place == WHOLE:
            return np.zeros(len(rows), int)
        return self.grid.result[rows] // 10 ** (DIGITS_AFTER[self.place] + 1)

    def _layouts(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([self.tokens.marks[rows], self.tokens.lengths[rows]])

    @cached_property
    def _hard(self) -> np.ndarray:
        return self.rows[~self.tokens.trivial[self.rows]]

    @cached_property
    def aligned(self) -> np.ndarray:
        """The rows of the commonest token layout, among those not trivial that have a partner.

        Patching and means per position need a position to mean one thing in every prompt.
        """
        rows = self._hard
        layout = np.unique(self._layouts(rows), axis=0, return_inverse=True)[1]
        group = layout * 10_000 + self._earlier(rows)
        kinds = np.unique(group * 10_000 + self.values(rows)) // 10_000
        groups, counts = np.unique(kinds, return_counts=True)
        paired = np.isin(group, groups[counts > 1])
        if not paired.any():
            return rows[paired]
        return rows[paired & (layout == np.bincount(layout[paired]).argmax())]

    def partners(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each aligned row, a random one with the same earlier digits and another answer."""
        return np.array([rng.choice(found) for found in self._partners_in(self, rows)])

    def partners_among(
        self, tasks: Sequence["PlaceTask"], rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[list[str], list[int]]:
        """Their operators and rows, with each of `tasks` that has a partner equally likely."""
        operators, chosen = [], []
        for found in zip(*(self._partners_in(task, rows) for task in tasks), strict=True):
            which = rng.choice(np.flatnonzero([len(own) for own in found]))
            operators.append(tasks[which].grid.operator)
            chosen.append(int(rng.choice(found[which])))
        return operators, chosen

    def _partners_in(self, task: "PlaceTask", rows: np.ndarray) -> Iterator[np.ndarray]:
        alike = task._hard[(task._layouts(task._hard) == self._layouts(rows[:1])).all(1)]
        earlier, values = task._earlier(alike), task.values(alike)
        for before, value in zip(self._earlier(rows), self.values(rows), strict=True):
            yield alike[(earlier == before) & (values != value)]

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each role in an aligned prompt."""
        last = len(self.prompts(self.aligned[:1])[0]) - 1
        marks = self.tokens.marks[self.aligned[0]].tolist()
        roles = {role: mark for role, mark in zip(ROLES, marks, strict=False) if mark != last}
        return roles | {"last": last}

    @cached_property
    def spans(self) -> dict[str, list[int]]:
        """Every token from op1 on, by role. A space counts with what follows it.

        "answer" is whatever lies between the equals sign and the last position.
        """
        *marked, (_, last) = self.positions.items()
        digits = len(str(self.grid.op1[self.aligned[0]])) if self.tokens.split else 1
        start, spans = self.positions["op1"] + 1 - digits, {}
        for role, end in (*marked, ("answer", last - 1), ("last", last)):
            spans[role], start = list(range(start, end + 1)), end + 1
        return {role: span for role, span in spans.items() if span}

    def reference(
        self, grids: Iterable[Tokens], n: int, rng: np.random.Generator
    ) -> list[list[int]]:
        """`n` prompts laid out like the aligned ones, shared evenly among the operators."""
        marks, length = self.tokens.marks[self.aligned[0]], self.positions["last"] + 1
        pools = [
            (other, np.flatnonzero((other.marks == marks).all(1) & (other.lengths > length)))
            for other in grids
        ]
        pools = [(other, rng.permutation(rows)) for other, rows in pools if len(rows)]
        turns = [(pools[i % len(pools)], i // len(pools)) for i in range(n)]
        return [other.ids[rows[turn % len(rows)]][:length] for (other, rows), turn in turns]
