import json
import sys
import warnings
from typing import NamedTuple

import jobs
import pytest
import tiny

from jaxinterp import cli


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `jaxinterp ARGUMENT...` in this process, from a new folder."""
    monkeypatch.chdir(tmp_path)
    # These would outlast the test.
    monkeypatch.setattr(cli.process, "keep_freed_memory", lambda: False)
    monkeypatch.setattr(cli.compile_cache, "cache_compiled_code", lambda: None)
    monkeypatch.setenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxinterp", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            cli.main()
        return Ended(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(command, tmp_path):
    """Gives a refusal's message, having checked that it stands alone and changed no file."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(*arguments):
        before = files()
        status, out, err = command(*arguments)
        assert (status, out) == (2, "")
        assert err.startswith("Error: ") and err.count("Error") == 1 and "Traceback" not in err
        assert files() == before
        return err

    return run


@pytest.fixture
def heads_config(tmp_path):
    """Writes `jobs.heads` as a config and a prompt file. Keywords replace or add top-level keys."""

    def write(**changes):
        columns = {
            "prompt": jobs.BASE,
            "source": jobs.SOURCE,
            "answer": jobs.ANSWERS,
            "distractor": jobs.OTHERS,
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = {
            "model": f"'{tiny.folder('llama')}'",
            "prompts": "'p.jsonl'",
            "over": "['layer', 'head']",
            "edit": "{kind = 'patch', site = 'z'}",
        }
        lines = [f"{key} = {value}\n" for key, value in (keys | changes).items() if value]
        (tmp_path / "c.toml").write_text("".join(lines))
        return tmp_path / "c.toml"

    return write
