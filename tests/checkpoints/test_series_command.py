"""`jaxinterp checkpoints`, with each kind of analysis."""

import json

import numpy as np
import pytest
import xarray as xr
from marked_checkpoints import PROMPTS, heads

import jaxinterp as ji
from jaxinterp.cli.checkpoints import run as series_command
from jaxinterp.cli.common import Flags


def command(config, *, delete_downloads, shard=None, **flags):
    flags = Flags("checkpoints", config, **flags)
    series_command(flags, delete_downloads=delete_downloads, shard=shard)


def run_command(series, tables, flags=None, **files):
    folder = series.parent
    for name, text in {"series.toml": f'model = "./run"\n{tables}', **files}.items():
        (folder / name).write_text(text)
    options = {"model": None, "delete_downloads": False, "mesh": "data=1", **(flags or {})}
    command(str(folder / "series.toml"), out=folder / "out", **options)
    assert (folder / "out/series.png").stat().st_size and (folder / "out/series.csv").exists()
    return xr.open_zarr(folder / "out/result.zarr").load()


def test_the_command_runs_a_users_function(series, capsys):
    code = "ROW = 0\ndef mark(model):\n    return model.network.outer['embed'][ROW, 0]\n"
    tables = 'steps = [512, 1000]\nfunction = {file = "f.py", name = "mark"}'
    assert run_command(series, tables, **{"f.py": code})["result"].values.tolist() == [1, 2]
    assert "checkpoint-512" in capsys.readouterr().out
    with pytest.raises(ji.InputError, match="another analysis"):
        run_command(series, tables, **{"f.py": code.replace("ROW = 0", "ROW = 1")})


def test_the_command_takes_a_shard_and_a_dtype(series, capsys):
    code = "def mixed(model):\n    return float(model.network.outer['embed'].dtype == 'float16')\n"
    tables = 'function = {file = "f.py", name = "mixed"}'
    with pytest.raises(FileNotFoundError, match=r"series\.png"):
        run_command(series, tables, {"shard": "0/2", "dtype": "mixed"}, **{"f.py": code})
    assert "This shard is done" in capsys.readouterr().out
    result = run_command(series, tables, {"shard": "1/2", "dtype": "mixed"})
    assert result["result"].values.tolist() == [1, 1, 1]


def test_the_command_runs_a_sweep_and_notices_changed_prompts(series):
    rows = [{"prompt": p, "answer": 9 + i, "distractor": 11 + i} for i, p in enumerate(PROMPTS)]
    lines = [json.dumps(row) + "\n" for row in rows]
    tables = (
        '[sweep]\nprompts = "p.jsonl"\nover = ["layer", "head"]\nedit = {kind = "zero", site = "z"}'
    )
    (result,) = run_command(series, tables, **{"p.jsonl": "".join(lines)}).data_vars.values()
    np.testing.assert_allclose(result.sel(step=1000), heads(ji.load(series)), atol=1e-5)
    with pytest.raises(ji.InputError, match="another analysis"):
        run_command(series, tables, **{"p.jsonl": lines[0]})


def test_the_command_runs_a_probe(series):
    rows = [{"prompt": [3 + i, 1 + i % 2], "label": i % 2} for i in range(60)]
    files = {"p.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}
    result = run_command(series, '[probe]\nprompts = "p.jsonl"\nsite = "embed"', **files)
    assert result["score"].values.tolist() == [1, 1, 1]


def test_the_command_runs_an_evaluation_that_shows_the_embedded_model_learning(tmp_path):
    (tmp_path / "c.toml").write_text(
        "steps = {stop = 6001, step = 6000}\n"
        "eval = {max_tokens = 2, arithmetic = {operators = '+', count = 50}}"
    )
    options = {"model": "embedded", "delete_downloads": False, "mesh": None}
    command(str(tmp_path / "c.toml"), out=tmp_path, **options)
    first, last = xr.open_zarr(tmp_path / "result.zarr")["accuracy"].sel(group="+").values
    assert first < 0.05 and last > 0.95


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("", "exactly one of the tables"),
        ('function = {file = "none.py", name = "f"}', "not found"),
        ('[eval]\nmodel = "embedded"\narithmetic = {}', "go at the top"),
    ],
)
def test_the_command_refuses_a_bad_config(series, tables, message):
    with pytest.raises(ji.InputError, match=message):
        run_command(series, tables)
