import ast
import json
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_and_prints_numbers(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    words = capsys.readouterr().out.lower().split()
    assert words and "nan" not in words


def test_the_tutorial_is_kept_without_outputs_and_finds_what_it_says(tmp_path, monkeypatch):
    notebook = json.loads(EXAMPLES[0].with_name("tutorial.ipynb").read_text(encoding="utf-8"))
    monkeypatch.chdir(tmp_path)
    names, pictures = {}, []
    for cell in notebook["cells"]:
        if cell["cell_type"] != "code":
            continue
        assert cell["outputs"] == [] and cell["execution_count"] is None
        *statements, last = ast.parse("".join(cell["source"])).body
        exec(compile(ast.Module(statements, []), cell["id"], "exec"), names)
        shown = eval(compile(ast.Expression(last.value), cell["id"], "eval"), names)
        for method in ("_repr_html_", "_repr_png_", "_repr_mimebundle_"):
            if hasattr(shown, method):
                pictures.append(getattr(shown, method)())
    assert len(list(filter(None, pictures))) == 8  # a Figure's _repr_html_ gives None
    assert names["replies"] == names["answers"]
    strongest = names["traced"].mean("prompt").idxmax("position")
    assert strongest.values.tolist() == [1, 4, 4, 4]
    first, second = names["cost"].nlargest(2)
    assert first > 3 * second
    by_remainder = [names["table"][i::3, j::3].mean() for i in range(3) for j in range(3)]
    assert by_remainder.pop(4) < 3 * min(by_remainder) < 0
    assert (tmp_path / "neuron.png").stat().st_size > 0
