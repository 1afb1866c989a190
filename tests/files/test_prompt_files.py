import pytest

from jaxinterp import InputError
from jaxinterp.files.prompts import read_prompts


def read(tmp_path, text, *columns):
    (tmp_path / "p.txt").write_text(text)
    return read_prompts(tmp_path / "p.txt", columns)


def test_positions_are_indices_or_substrings_and_the_source_may_have_its_own(tmp_path):
    text = "prompt,source,Position end,substring_a,source_substring_a\n12+3=,450+3=,-1.0,12,450\n"
    file = read(tmp_path, text, "source")
    assert file.columns == {"prompt": ["12+3="], "source": ["450+3="]}
    assert file.positions == {"end": [-1], "a": ["12"]}
    assert file.source_positions == {"end": [-1], "a": ["450"]}


def test_a_number_is_an_id_only_beside_token_ids(tmp_path):
    assert read(tmp_path, '{"prompt": [1, 2], "answer": 7}', "answer").columns["answer"] == [[7]]
    assert read(tmp_path, '{"prompt": "3+4=", "answer": 7}', "answer").columns["answer"] == ["7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,source,position_a\nx,y,x\n", "line 2.*name it substring_a"),
        ("prompt,source,position_a\nx,y,1.5\n", "line 2.*token's index"),
        ("prompt,source,position_a\nx,y,1\nx,y,\n", "line 3: There is no 'position_a'"),
        ("prompt,source,substring_a\nx,y,x\n", "line 2.*Add a column source_substring_a"),
        ("prompt,source,position_a,substring_a\nx,x,0,x\n", "name one position"),
        ('{"prompt": [1], "source": "x"}', "line 1: source mixes text and token ids"),
        ("prompt\nx\n", "no column 'source'"),
    ],
)
def test_bad_prompts_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, "source")


@pytest.mark.parametrize(
    "text",
    [
        "Clean,corrupted,label,prompt,at\n1+1=,1+2=,2,other,-1\n",
        '{"Clean": "1+1=", "corrupted": "1+2=", "label": 2, "prompt": "other", "at": -1}',
    ],
)
def test_columns_of_other_names_are_shown_and_can_be_mapped(tmp_path, text):
    path, wanted = tmp_path / "p.txt", ["source", "answer"]
    path.write_text(text)
    shown = "columns = .*Found: 'Clean', 'corrupted', 'label'.*Wanted: 'prompt', 'source', 'answer'"
    with pytest.raises(InputError, match=shown):
        read_prompts(path, wanted, {})
    renamed = {"prompt": "clean", "source": "Corrupted", "answer": "label", "position_end": "at"}
    file = read_prompts(path, wanted, renamed)
    assert file.columns == {"prompt": ["1+1="], "source": ["1+2="], "answer": ["2"]}
    assert file.positions == {"end": [-1]}
    with pytest.raises(InputError, match=r"no column 'labl'. If 'label' is meant"):
        read_prompts(path, wanted, renamed | {"answer": "labl"})
    with pytest.raises(InputError, match=r"'columns\.promt'. Did you mean 'prompt'"):
        read_prompts(path, [], {"promt": "clean"})


def test_a_probes_numbers_follow_the_decimal_mark_of_the_file(tmp_path):
    assert read(tmp_path, "prompt;y\na;0,5\nb;1,250\n", "y").columns["y"] == ["0.5", "1.250"]
    with pytest.raises(InputError, match=r"line 2: 1\.250 is unclear"):
        read(tmp_path, "prompt;y\na;1.250\n", "y")
    assert read(tmp_path, "prompt;answer\na;1.250\n", "answer").columns["answer"] == ["1.250"]
