"""Check a user's prompts and named positions, and lay them out as a padded `Batch` of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int

from jaxinterp.errors import InputError, suggest
from jaxinterp.files.messages import is_conversation
from jaxinterp.interventions.arrays import is_named, spread

# The position of every token that follows the prompt, unless the prompts define this name.
GENERATED = "generated"
WHOLE_PROMPT = "prompt"  # likewise the position of all the prompt's own tokens
PROMPT_ROW = "prompt_row"  # the coordinate that numbers a result's prompts, if they have labels


class Prompts:
    """A batch of prompts, with names for the tokens that matter.

    Every function that takes prompts also takes plain strings or lists of token ids. Use this class
    when the token that you want has a different index in each prompt. Name the token here, and
    select it with `ji.at(site, position=name)`.

    Args:
        texts: A string, a list of strings, a list of token-id lists, a pandas column, or the whole
            output of a tokenizer.
        positions: A name for each single token of interest, such as
            `{"subject": ["Mary", "John"]}`. Give a token index, or a substring, which stands for
            its last token. Give one value for all prompts, or a list with one for each.
        spans: A name for each run of tokens. Give a substring, or a `range` of token indices: one
            for all prompts, or a list with one for each. A span may differ in length between
            prompts.
        bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.
        attention_mask: For padded token ids, 1 at each real token and 0 at padding.

    Attributes:
        positions: A dict from the name of each position to a list with its value in each prompt.
        spans: A dict from the name of each span to a list with its value in each prompt.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ji.Prompts(["12+34=", "50+27="], positions={"larger": ["34", "50"]})
        >>> larger = ji.at("resid_pre", layer=0, position="larger")
        >>> model.record(prompts, larger, labelled=True).token.values.tolist()
        ['34', '50']

    Notes:
        - `len(prompts)` counts the prompts. Indexing by an int, a slice or a list gives a `Prompts`
          that keeps the names.
        - A token index counts BOS and never counts padding. A negative index counts from the end.
        - A substring must occur exactly once in its prompt. A position is the token that holds the
          substring's last byte, and a span is every token that holds part of the substring.
        - A recorded span is padded on the left, as prompts are. The tokens of a span named "start"
          are labelled "start[-2]", "start[-1]" and so on.
        - BOS is never doubled. Source and reference prompts follow the `bos` of the base prompts,
          unless they set their own. Plain text beside chat prompts is tokenized as it would be
          alone.
        - Text is refused if it has a character that the vocabulary lacks.
        - Padding is removed from token ids that come with a mask. Without a mask, padding is
          removed where it is unmistakable, and the ids are refused where it could be a real token.
        - A pandas column works wherever a list does. Its index becomes the `prompt` coordinate of
          results and of a sweep's store.
        - Columns are paired by order, not by index. So answers, labels or positions are refused if
          they have the prompts' index in another order. Source prompts may be in any order.
    """

    # Whether a mask said which ids are real. It is set on an instance only when true, since stores
    # know an analysis by the attributes of the objects that it reads.
    _masked = False
    _templated = False  # whether a chat template wrote the texts, and so chose their BOS
    _index: np.ndarray | None = None  # that of the pandas column that the prompts came from

    def __init__(
        self,
        texts: Any,
        positions: Mapping[str, Any] | None = None,
        *,
        spans: Mapping[str, Any] | None = None,
        bos: bool | None = None,
        attention_mask: Any = None,
    ) -> None:
        if bos is not None and not isinstance(bos, bool):
            raise InputError(f"bos={bos!r} must be True, False or None.")
        if positions is not None and not isinstance(positions, Mapping):
            raise InputError('positions= maps names to positions, such as {"subject": [1, 3]}.')
        if isinstance(texts, Mapping) and "input_ids" in texts:
            if attention_mask is None and "attention_mask" in texts:
                attention_mask = _rows(texts["attention_mask"])
            texts = _rows(texts["input_ids"])
        self.items = _items(texts)
        self._index = _index_of(texts)
        if attention_mask is not None:
            self.items, self._masked = _unpadded(self.items, attention_mask), True
        self.bos = bos
        self.positions = {
            name: per_prompt(value, len(self.items), f"The position {name!r}")
            for name, value in (positions or {}).items()
        }
        self.spans = _spans(spans, len(self.items))
        for name, column in (*(positions or {}).items(), *(spans or {}).items()):
            require_same_order(self._index, column, f"The values of {name!r}")
        if both := [name for name in self.spans if name in self.positions]:
            raise InputError(f"{both[0]!r} names both a position and a span. Rename one of them.")

    @classmethod
    def chat(
        cls,
        model: Any,
        conversations: Any,
        positions: Mapping[str, Any] | None = None,
        *,
        spans: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Prompts:
        """Turn conversations into prompts, using the model's chat template.

        Each prompt ends where the assistant's reply begins. If the last message is the assistant's,
        the reply continues that message.

        Args:
            model: A model whose tokenizer has a chat template.
            conversations: A list of `{"role": ..., "content": ...}` messages, or a list of such
                lists.
            positions: Names for single tokens, as in `ji.Prompts`.
            spans: Names for runs of tokens, as in `ji.Prompts`.
            **options: Options of the template, such as `enable_thinking=False`.

        Returns:
            A `ji.Prompts` with one prompt for each conversation.

        Raises:
            InputError: The model has no template, the template would drop a message, or it has no
                such option.

        Example:
            The embedded model is not a chat model, so this example gives it a template.

            >>> model = ji.load("embedded")
            >>> model.tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}="
            >>> prompts = ji.Prompts.chat(model, [{"role": "user", "content": "12+34"}])
            >>> model.tokenizer.decode(model.tokenize(prompts)[0])
            '<s>12+34='

        Notes:
            - The tokens are those of `apply_chat_template` in transformers, with at most one BOS at
              the start.
            - A message's content is a string, or a list of `{"type": "text", "text": ...}` parts.
            - A template that writes today's date, such as Llama 3.2's, always gets 26 July 2024, so
              that every run has the same text.
        """
        prompts = cls(model._chat_texts(conversations, options), positions, spans=spans, bos=False)
        prompts._templated, prompts._index = True, _index_of(conversations)
        return prompts

    @classmethod
    def with_replies(
        cls, model: Any, prompts: Any, replies: Any, spans: str = "sentences"
    ) -> Prompts:
        """Append a reply to each prompt, and name each sentence of the reply.

        The sentences become the spans "sentence0", "sentence1" and so on.

        Args:
            model: The model whose tokenizer is used.
            prompts: Texts, conversations or a `ji.Prompts`. They keep their tokens, their named
                positions and spans, and their pandas index.
            replies: One reply for each prompt. A reply is a string, which `ji.eval.sentences`
                splits, or a list of its sentences.
            spans: How the reply is divided. The only choice is "sentences".

        Returns:
            A `ji.Prompts` that holds token ids.

        Example:
            >>> model = ji.load("embedded")
            >>> joined = ji.Prompts.with_replies(model, ["12+34="], [["46", "+1=47"]])
            >>> {name: len(tokens) for name, (tokens,) in joined.spans.items()}
            {'sentence0': 1, 'sentence1': 4}

        Notes:
            - The reply becomes part of the prompt, so `position="prompt"` includes it.
            - A reply is tokenized whole. A token that lies across two sentences belongs to the
              first.
            - If the replies differ in their number of sentences, only the sentences that all of
              them have are named, with a warning. Give one reply at a time to reach the others.
        """
        if spans != "sentences":
            raise InputError(f'spans={spans!r:.80} is not known. Give spans="sentences".')
        if not hasattr(model, "_with_replies"):
            raise InputError(f"Expected a model from ji.load, but got {model!r:.80}.")
        listed = _plain(prompts)
        first = listed[0] if isinstance(listed, list) and listed else None
        if is_conversation(listed) or is_conversation(first):
            prompts = cls.chat(model, prompts)
        return model._with_replies(as_prompts(prompts), replies)

    @property
    def labels(self) -> np.ndarray | None:
        """The index of the pandas column that the prompts came from.

        It is None for other prompts, and for an index that counts 0, 1, 2 and so on.
        """
        index = self._index
        return None if index is None or index.tolist() == list(range(len(index))) else index

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Prompts:
        chosen: Any = index if isinstance(index, int | slice) else np.asarray(index)
        rows: Any = np.atleast_1d(np.arange(len(self))[chosen]) if np.size(chosen) else []
        return self._like(rows, self.bos)

    def __repr__(self) -> str:
        names = f", positions {', '.join(self.positions)}" if self.positions else ""
        names += f", spans {', '.join(self.spans)}" if self.spans else ""
        return f"<{len(self)} prompts, the first {self.items[0]!r}{names}>"

    def _like(self, rows: Sequence[int], bos: bool | None) -> Prompts:
        items = [self.items[i] for i in rows]
        positions = {name: [value[i] for i in rows] for name, value in self.positions.items()}
        spans = {name: [value[i] for i in rows] for name, value in self.spans.items()}
        mask = [[1] * len(ids) for ids in items] if self._masked else None
        prompts = Prompts(items, positions, spans=spans, bos=bos, attention_mask=mask)
        prompts._templated = self._templated and bos == self.bos
        if self._index is not None:
            prompts._index = self._index[np.asarray(rows)]
        return prompts


PromptsLike = (
    Prompts | str | Sequence[str] | Sequence[Sequence[int]] | np.ndarray | Mapping[str, Any]
)


def as_prompts(prompts: Any, bos: bool | None = None) -> Prompts:
    if not isinstance(prompts, Prompts):
        return Prompts(prompts, bos=bos)
    return prompts if bos is None else prompts._like(range(len(prompts)), bos)


def require_same_order(index: np.ndarray | None, column: object, what: str) -> None:
    """Refuse a pandas column with the prompts' labels in another order. Pairing is by order."""
    if index is None or (other := _index_of(column)) is None:
        return
    ours, theirs = list(map(str, index)), list(map(str, other))
    if ours != theirs and Counter(ours) == Counter(theirs):
        raise InputError(
            f"{what} have the prompts' index in another order. Put them in the prompts' order with "
            "column.loc[prompts.index], or pair them as they are with column.tolist()."
        )


def _index_of(column: Any) -> np.ndarray | None:
    index: Any = getattr(column, "index", None)
    return index.to_flat_index().to_numpy() if hasattr(index, "to_flat_index") else None


def without_padding(rows: list[list[int]], filler: int, *, opens: bool, closes: bool) -> list[Any]:
    """Remove the `filler` ids with which rows were filled out to one length.

    A filler that is also the token that `opens` or `closes` a text may stand there once in each.
    Rows are refused if it cannot be told from them how much is padding.
    """
    if len({len(ids) for ids in rows}) > 1:
        return rows
    filled, padding = np.array(rows) == filler, []
    for from_edge, usual in ((filled, int(opens)), (filled[:, ::-1], int(closes))):
        runs = np.logical_and.accumulate(from_edge, axis=1).sum(axis=1)
        padding.append(runs - runs.min())
        # One more filler in some rows may be a real token, as where documents are joined.
        if runs.min() > usual or padding[-1].max() == 1:
            raise InputError(
                f"The prompts begin or end with the id {filler}, which may be padding or a real "
                "token. Say which: give the tokenizer's whole output, or ji.Prompts(ids, "
                "attention_mask=mask), where the mask is all 1s if nothing is padding."
            )
    return [ids[left : len(ids) - right] for ids, left, right in zip(rows, *padding, strict=True)]


def per_prompt(value: Any, count: int, what: str) -> list[Any]:
    """A list with one entry per prompt, from that or from one string or int for all."""
    if hasattr(value, "to_dataset"):  # an xarray.DataArray, as many of our results are
        if value.dims != ("prompt",) or value["prompt"].values.tolist() != list(range(count)):
            raise InputError(
                f"{what}: an xarray array needs the one axis `prompt`, numbered from 0 to "
                f"{count - 1}. Select the other axes, or give `.values` in the prompts' order."
            )
        value = value.values
    value = _plain(spread(value, ("prompt",), what) if is_named(value) else value)
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{what}: {len(value)} given for {count} prompts. Give one per prompt.")
    return [_plain(item) for item in value]


def token_ids(item: Any, what: str) -> list[int]:
    """`item` as a non-empty list of Python ints."""
    ids = [_plain(token) for token in item] if isinstance(item, list) else None
    if ids is None or not all(type(token) is int for token in ids):
        raise InputError(f"{what} is {item!r:.80}. Give a string or a list of token ids.")
    if not ids:
        raise InputError(f"{what} is empty. Give at least one token.")
    return ids


def _plain(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise InputError(
            "Token ids and positions are checked, so they cannot be traced by JAX. Only ji.score "
            "and calling the model take a traced array of ids [prompt, position]."
        )
    if isinstance(value, tuple | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _spans(given: Mapping[str, Any] | None, count: int) -> dict[str, list[str | range]]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError('spans= maps names to substrings, such as {"subject": ["New York"]}.')
    spans = {}
    for name, value in (given or {}).items():
        value = [value] * count if isinstance(value, str | range) else _plain(value)
        for span in value if isinstance(value, list) else [value]:
            is_run = isinstance(span, range) and span.step == 1
            if not (is_run or isinstance(span, str)) or not span:
                raise InputError(
                    f"The span {name!r} is {span!r:.80}. Give part of a text prompt, or a range "
                    "of one or more token indices, such as range(1, 3)."
                )
        if len(value) != count:
            raise InputError(
                f"The span {name!r}: {len(value)} given for {count} prompts. Give one per prompt."
            )
        spans[name] = list(value)
    return spans


def _items(texts: Any) -> list[Any]:
    if is_named(texts):
        texts = spread(texts, ("prompt", "position"), "The prompts")
    items = [texts] if isinstance(texts, str) else _plain(texts)
    if not isinstance(items, list):
        raise InputError(f"Prompts are a string or a list of strings or of id lists: {texts!r:.80}")
    if not items:
        raise InputError("There are no prompts. Give at least one.")
    if all(isinstance(item, str) for item in items):
        return list(items)
    if any(isinstance(item, str) for item in items):
        raise InputError("The prompts mix strings with other values. Give all text or all ids.")
    if type(_plain(items[0])) is int:
        raise InputError("The prompts are a flat list of ints. Put each prompt in a list: [[...]].")
    return [token_ids(_plain(item), f"Prompt {i}") for i, item in enumerate(items)]


def _rows(value: Any) -> Any:
    """A tokenizer's output for one text is flat, and for several is a list of lists."""
    rows = _plain(value)
    return [rows] if isinstance(rows, list) and rows and type(rows[0]) is int else rows


def _unpadded(items: list[Any], attention_mask: Any) -> list[list[int]]:
    if isinstance(items[0], str):
        raise InputError("attention_mask= goes with token ids. Text is never padded: leave it out.")
    if is_named(attention_mask):
        attention_mask = spread(attention_mask, ("prompt", "position"), "attention_mask")
    masks = per_prompt(attention_mask, len(items), "The rows of attention_mask")
    result = []
    for row, (ids, mask) in enumerate(zip(items, masks, strict=True)):
        what = f"The attention_mask of prompt {row} is {mask!r:.80}"
        has_one_each = isinstance(mask, list) and len(mask) == len(ids)
        if not has_one_each or any(flag not in (0, 1) for flag in mask):
            raise InputError(f"{what}. Give a 0 or a 1 for each of its {len(ids)} ids.")
        real = np.flatnonzero(mask)
        if not real.size or real[-1] - real[0] >= real.size:
            raise InputError(f"{what}. Give one unbroken run of 1s, with 0s only at the ends.")
        result.append(ids[real[0] : real[-1] + 1])
    return result


@dataclass(frozen=True)
class Batch:
    """Prompts as columns of tokens, padded on the left so that all end at column `width - 1`.

    Columns from `width` on follow the prompt. Each belongs to a branch (one teacher-forced answer),
    which sees the prompt and itself but no other branch.
    """

    tokens: Int[np.ndarray, "prompt column"]
    positions: Int[np.ndarray, "prompt column"]  # within each prompt; negative at padding
    branch: Int[np.ndarray, " column"]  # 0 for the prompt
    width: int  # the length of the longest prompt
    names: dict[str, Int[np.ndarray, " prompt"]]  # each named position's column in each prompt
    bos: bool | None = None  # what source and reference prompts follow
    # The columns of each span's first and last tokens.
    spans: dict[str, Int[np.ndarray, "prompt 2"]] = field(default_factory=dict)
    labels: np.ndarray | None = None  # [prompt], if the user's prompts had an index

    @classmethod
    def of(
        cls,
        ids: Sequence[Sequence[int]],
        names: Mapping[str, Sequence[int]] | None = None,
        bos: bool | None = None,
        spans: Mapping[str, Sequence[range]] | None = None,
    ) -> Batch:
        lengths = np.array([len(row) for row in ids])
        width = int(lengths.max())
        positions = (np.arange(width) - (width - lengths)[:, None]).astype(np.int32)
        tokens = np.zeros_like(positions)
        tokens[positions >= 0] = np.concatenate(ids)
        batch = cls(tokens, positions, np.zeros(width, np.int32), width, {}, bos)
        for name, given in (names or {}).items():
            batch.names[name] = batch.locate(np.asarray(given), f"The position {name!r}")
        for name, runs in (spans or {}).items():
            if mixed := [run for run in runs if run[0] < 0 <= run[-1]]:
                raise InputError(f"The span {name!r} is {mixed[0]}. Count from one end only.")
            ends = [np.array([run[end] for run in runs]) for end in (0, -1)]
            columns = [batch.locate(end, f"The span {name!r}: position") for end in ends]
            batch.spans[name] = np.stack(columns, 1)
        return batch

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def columns(self) -> int:
        """The number of columns: `width`, and then the tokens that follow the prompt."""
        return self.tokens.shape[1]

    @property
    def lengths(self) -> np.ndarray:
        return self.positions[:, self.width - 1] + 1

    @property
    def is_of_one_length(self) -> bool:
        return bool(self.valid[:, 0].all())

    @property
    def valid(self) -> np.ndarray:
        return self.positions >= 0

    @property
    def coordinates(self) -> dict[str, Any]:
        """The xarray coordinates along a result's `prompt` axis."""
        rows = np.arange(len(self))
        if self.labels is None:
            return {"prompt": rows}
        return {"prompt": self.labels, PROMPT_ROW: ("prompt", rows)}

    def ids(self, row: int) -> list[int]:
        length = self.positions[row, self.width - 1] + 1  # `lengths` would compute every prompt's
        return self.tokens[row, self.width - length : self.width].tolist()

    def take(self, rows: np.ndarray) -> Self:
        """Keep only some prompts."""
        names = {name: columns[rows] for name, columns in self.names.items()}
        spans = {name: ends[rows] for name, ends in self.spans.items()}
        tokens, positions = self.tokens[rows], self.positions[rows]
        labels = None if self.labels is None else self.labels[rows]
        return replace(
            self, tokens=tokens, positions=positions, names=names, spans=spans, labels=labels
        )

    def cut(self, columns: int) -> Batch:
        """Keep only so many leading columns."""
        tokens, positions = self.tokens[:, :columns], self.positions[:, :columns]
        width, branch = min(self.width, columns), self.branch[:columns]
        return replace(self, tokens=tokens, positions=positions, branch=branch, width=width)

    def followed_by(self, tokens: np.ndarray) -> Batch:
        """Add one more branch of tokens [prompt, n] after the prompts."""
        count = tokens.shape[1]
        positions = self.lengths[:, None] + np.arange(count)
        return replace(
            self,
            tokens=np.concatenate([self.tokens, tokens], 1, dtype=np.int32),
            positions=np.concatenate([self.positions, positions], 1, dtype=np.int32),
            branch=np.concatenate([self.branch, np.full(count, self.branch.max() + 1)]),
        )

    @property
    def defined(self) -> list[str]:
        """The names of its positions and spans."""
        return [*self.names, *self.spans]

    def is_span(self, position: object) -> bool:
        return isinstance(position, str) and position in self.spans

    def is_generated(self, position: object) -> bool:
        """Whether a position stands for the tokens that follow the prompt."""
        return isinstance(position, str) and position == GENERATED and position not in self.defined

    def columns_of(self, position: Any) -> Int[np.ndarray, "prompt token"]:
        """A position's or span's columns. Shorter spans are filled out on the left with -1."""
        if not self.is_span(position):
            return self.locate(position)[:, None]
        first, last = self.spans[position].T
        columns = last[:, None] + np.arange(-(last - first).max(), 1)
        return np.where(columns >= first[:, None], columns, -1)

    def locate(self, position: Any, what: str = "Position") -> np.ndarray:
        """Find each prompt's column for a name, an index, or one index per prompt."""
        if isinstance(position, str):
            if position in self.spans or self.is_generated(position):
                raise InputError(
                    f"{position!r} stands for several tokens, and one is needed here. Name it "
                    "with ji.Prompts(texts, positions=...)."
                )
            if position not in self.names:
                raise InputError(
                    f"The prompts define no position {position!r}. "
                    f"{suggest(position, self.defined)} "
                    "Name positions with ji.Prompts(texts, positions=...)."
                )
            return self.names[position]
        index = self.indices(position)
        outside = (index >= self.lengths) | (index < -self.lengths)
        if outside.any():
            row = int(outside.argmax())
            length = self.lengths[row]
            raise InputError(
                f"{what} {index[row]} is out of range for prompt {row}, which has {length} "
                f"tokens. Use 0 to {length - 1}, or -{length} to -1 from the end."
            )
        return np.where(index < 0, self.width + index, self.width - self.lengths + index)

    def indices(self, position: Any) -> np.ndarray:
        return np.array(per_prompt(position, len(self), "The positions"))
