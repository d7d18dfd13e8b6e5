"""A trial's process leaves nothing behind."""

import os
import time

import pytest

from xla_callbacks.repair.aside import AsideFailed, aside


def test_memory_output_and_open_files_stay_as_they_were(tmp_path, capfd):
    (tmp_path / "data").write_text("one\ntwo\n")
    seen = []
    with open(tmp_path / "data", "rb", buffering=0) as data, open(tmp_path / "log", "w") as log:

        def step():
            seen.append(1)
            print("loss", file=log, flush=True)
            print("loss", flush=True)
            return data.read()

        assert aside(step, 10) == data.read() == b"one\ntwo\n"
    assert (seen, (tmp_path / "log").read_text(), capfd.readouterr().out) == ([], "", "")


def test_it_may_not_write_a_file(tmp_path):
    with pytest.raises(AsideFailed, match="may not write"):
        aside(lambda: (tmp_path / "new").write_text("x"), 10)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "seconds", "why"),
    [
        (lambda: 1 / 0, 10, "ZeroDivisionError"),
        (lambda: os._exit(1), 10, "crashed"),
        (lambda: time.sleep(9), 0.1, "took"),
    ],
)
def test_a_failure_is_named(function, seconds, why):
    with pytest.raises(AsideFailed, match=why):
        aside(function, seconds)
