from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field

from jaxinterp import InputError
from jaxinterp.cli.eval import EvalConfig
from jaxinterp.files.config import find_config, read_config
from jaxinterp.files.config_errors import check_ranges


@dataclass(frozen=True)
class Inner:
    rate: float = 0.1
    mode: Literal["fast", "exact"] = "fast"


@dataclass(frozen=True)
class Outer:
    name: str
    file: Path | None = None
    layers: int | tuple[int, ...] = 0
    pair: tuple[int, str] = (0, "")
    sizes: dict[str, int] = field(default_factory=dict)
    inner: Inner = Inner()


TEXT = """name = "caf\u00e9"
file = 'data\\p.csv'
layers = [1, 2]
sizes = {"+" = 3}
[inner]
rate = 1
"""


def read(tmp_path, text, overrides=None, encoding="utf-8"):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "c.toml", Outer, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_fills_its_dataclass(tmp_path, encoding, newline):
    config = read(tmp_path, TEXT.replace("\n", newline), encoding=encoding)
    file = tmp_path.resolve() / "data" / "p.csv"
    assert config == Outer("caf\u00e9", file, (1, 2), sizes={"+": 3}, inner=Inner(1.0))
    assert type(config.inner.rate) is float


def test_overrides_replace_keys_unless_they_are_none(tmp_path):
    config = read(tmp_path, TEXT, {"name": None, "layers": 0, "inner.mode": "exact"})
    assert (config.name, config.layers, config.inner) == ("caf\u00e9", 0, Inner(1.0, "exact"))


BAD = {
    "Unknown key 'layer'. Did you mean 'layers'": "layer = 1",
    "Unknown key 'inner.RATE'. Did you mean 'rate'": "inner.RATE = 1",
    "inner.mode cannot be 'exakt'. Did you mean 'exact'": "inner.mode = 'exakt'",
    "layers must be a whole number or a list, not True": "layers = true",
    r"layers\[1\] must be a whole number, not 2.5": "layers = [1, 2.5]",
    "does not fit": f"layers = {2**64}",
    r"'pair\[1\]' is missing": "pair = [1]",
    "inner.rate must be a finite number": "inner.rate = nan",
    "inner must be a table": "inner = 3",
    "is no path": r'file = "data\new.csv"',
    "line 2.*single quotes": r'file = "C:\Users"',
    "line 2.*straight quotes": "file = \u201cp.csv\u201d",
    "line 2.*needs quotes": "file = p.csv",
    "format_version 2.*Upgrade": "format_version = 2",
    "nests more": "layers = " + "[" * 40 + "]" * 40,
    "nests more than": "layers = " + "[" * 50_000,
    "nests more than 32": "a." * 200_000 + "a = 1",
    "limit of 1 MB": "#" * 1_000_001,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_config_is_refused(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"name = 'x'\n{BAD[message]}\n")


def test_a_missing_key_is_named(tmp_path):
    with pytest.raises(InputError, match=r"c\.toml: The key 'name' is missing"):
        read(tmp_path, "")


def test_a_bundled_name_is_found_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("embedded").mkdir()
    assert find_config("embedded", "sweep").match("configs/sweep/embedded.toml")
    with pytest.raises(InputError, match="Did you mean 'gpt2-heads'"):
        find_config("gpt2_head", "sweep")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("layer = {stopp = 3}", r"Unknown key 'edits\[0\].layer.stopp'. Did you mean 'stop'"),
        ("layer = {start = 3}", r"The key 'edits\[0\].layer.stop' is missing"),
        ("layer = {stop = 3, step = 0}", "layer.step is 0. Give more than 0"),
        ("layer = '3'", r"layer must be a whole number or a list or a table, not '3'"),
        ("position = [1, 2.0]", r"position\[1\] must be a whole number or text in quotes"),
    ],
)
def test_a_mistake_inside_a_union_is_named(tmp_path, edit, message):
    (tmp_path / "c.toml").write_text(f"tasks = 't'\n[[edits]]\nkind = 'zero'\nsite = 'z'\n{edit}")
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "c.toml", EvalConfig)


@dataclass(frozen=True)
class Ranged:
    share: Annotated[float, Field(gt=0, le=1)] = 0.5
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    first: Annotated[int, Field(ge=0)] | None = None
    last: Annotated[int | None, Field(le=9)] = None
    counts: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1, max_length=2)
    ] = (1,)
    name: Annotated[str, Field(min_length=1)] = "a"

    def __post_init__(self):
        check_ranges(self)


@dataclass(frozen=True)
class HoldsRanged:
    inner: Ranged | None = None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("share = 0", "inner.share is 0. Give more than 0."),
        ("share = 1.5", "inner.share is 1.5. Give 1 or less."),
        ("held_out = 1.0", "inner.held_out is 1.0. Give less than 1."),
        ("first = -1", "inner.first is -1. Give 0 or more."),
        ("last = 10", "inner.last is 10. Give 9 or less."),
        ("counts = [1, 0]", "inner.counts[1] is 0. Give 1 or more."),
        ("counts = [0]", "inner.counts[0] is 0. Give 1 or more."),
        ("counts = []", "inner.counts is []. Give 1 or more entries."),
        ("counts = [1, 2, 3]", "inner.counts is [1, 2, 3]. Give 2 or fewer entries."),
        ("name = ''", "inner.name is ''. Give 1 or more characters."),
    ],
)
def test_a_value_out_of_range_is_named_with_what_to_give(tmp_path, line, message):
    (path := tmp_path / "ranged.toml").write_text(f"[inner]\n{line}\n")
    with pytest.raises(InputError) as caught:
        read_config(path, HoldsRanged)
    assert str(caught.value) == f"{path}: {message}"


def test_ranges_hold_for_settings_built_in_python():
    Ranged(share=np.float32(1), first=np.int64(3), held_out=0)
    for wrong in ({"share": float("nan")}, {"share": "0.5"}, {"first": -1}, {"counts": (0,)}):
        with pytest.raises(InputError, match=f"^{next(iter(wrong))}"):
            Ranged(**wrong)
