import csv
import errno
import os

import numpy as np
import pandas as pd
import pytest

from jaxinterp import InputError
from jaxinterp.files.output import prepare_folder, replacing_folder, write_atomic, write_csv


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "-5+3=", "+", "@x", " =1", "\tx"]
    harmless = ["-5", "007", "1+1=", "a\rb", 'a,"b"\n', ""]
    numbers = [-1.5, -1e-9, np.nan] * 4
    frame = pd.DataFrame({"=text": formulas + harmless, "x": numbers, "n": range(-12, 0)})
    write_csv(frame, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=text", "x", "n"]
    assert [row[0] for row in rows] == ["'" + text for text in formulas] + harmless
    np.testing.assert_array_equal([float(row[1]) for row in rows], numbers)
    assert [int(row[2]) for row in rows] == list(range(-12, 0))


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomic(tmp_path / "a.txt", "earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_atomic(tmp_path / "a.txt", "later")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "earlier"}


def test_a_folder_is_replaced_whole_or_left_as_it_was(tmp_path):
    def write(name, fails=False):
        with replacing_folder(tmp_path / "out") as scratch:
            write_atomic(scratch / name, "")
            if fails:
                raise OSError(errno.ENOSPC, "No space left on device")

    write("first")
    write("second")
    with pytest.raises(InputError, match="No space left"):
        write("third", fails=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "second"]


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_folder_that_cannot_be_made_is_refused(tmp_path, folder):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write to"):
        prepare_folder(tmp_path / folder)
