"""The option, the advice that names it, and a hand-written loop with no framework."""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xla_callbacks
from tests.unit.repair.test_static_shapes import text, token_labels
from xla_callbacks.base import flags
from xla_callbacks.base.options import resolve
from xla_callbacks.cli.main import main
from xla_callbacks.diagnosis.advice.catalogue import words_for
from xla_callbacks.diagnosis.advice.repair import offered
from xla_callbacks.schema.names import Trainer
from xla_callbacks.schema.records import Array

PACKAGE = Path(xla_callbacks.__file__).parent


def test_no_file_that_observes_imports_the_repairs():
    files = [*PACKAGE.glob("*/**/*.py"), *(PACKAGE / "integrations").rglob("*.py")]
    importers = {
        path.relative_to(PACKAGE).as_posix()
        for path in files
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if f"{getattr(node, 'module', None) or ''}.{alias.name}.".lstrip(".").startswith("xla_callbacks.repair.")
    }
    outside = {name for name in importers if not name.startswith("repair/")}
    assert outside == {"integrations/huggingface/repair.py", "integrations/lightning/repair.py"}


def test_a_run_without_the_option_loads_none_of_them(tmp_path):
    code = "import sys, xla_callbacks as x\nwith x.Profiler() as p: list(p.steps([1, 2]))\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path).stdout.split()
    assert "xla_callbacks.session.session" in loaded
    assert [name for name in loaded if name.startswith("xla_callbacks.repair")] == []


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--xla_repair python a.py", "True"),
        ("python a.py --xla-repair", "True"),
        ("python --xla_repair no a.py", "False"),
    ],
)
def test_the_flag_needs_no_value(words, value):
    assert flags.split(words.split()) == (["python", "a.py"], {"xla_repair": value}, True)


def test_the_flag_implies_profiling(capsys):
    xla_callbacks.add_arguments(parser := argparse.ArgumentParser())
    assert xla_callbacks.options_from(parser.parse_args(["--xla_repair"])) == {"xla_repair": True}
    assert xla_callbacks.options_from(parser.parse_args(["--xla_repair", "false"])) is None
    assert resolve({}, {"XLA_CALLBACKS_XLA_REPAIR": "1"}).xla_repair and not resolve({}, {}).xla_repair
    assert main(["run", "--xla_repair", "--xla_profile", "false", "true"]) == 2
    assert "needs the profiler" in capsys.readouterr().err


def looped(folder, batches, **details):
    with xla_callbacks.Profiler(xla_repair=True, profiling_dir=folder) as profiler:
        shapes = [batch["input_ids"].shape for batch in profiler.steps(batches, **details)]
    return shapes, profiler.summary()


@pytest.mark.parametrize(("lengths", "is_found"), [((34, 33), False), ((34, 2, 2, 2), True)])
def test_only_the_users_own_padding_is_waste(tmp_path, lengths, is_found):
    _, summary = looped(tmp_path, [text(lengths, labels=token_labels)] * 20)
    assert summary["padding_fraction"] > 0.45
    assert ("padding_waste" in [finding["kind"] for finding in summary["findings"]]) == is_found


def test_a_loop_gets_padded_batches_and_an_account_of_them(tmp_path, capsys):
    shapes, summary = looped(tmp_path, [text((length, 2), labels=token_labels) for length in (5, 9, 20, 40)])
    assert shapes == [(2, 32), (2, 32), (2, 32), (2, 64)]
    assert summary["batch_lengths"] == {"inputs": {"5": 1, "9": 1, "20": 1, "40": 1}, "decoder": {}, "shapes": 2}
    assert summary["repairs"]["added_padding_fraction"] == pytest.approx(1 - 74 / 160)
    assert summary["repairs"]["estimated_compiles_avoided"] == 2
    shown = " ".join("".join(capsys.readouterr()).split())
    assert "Repaired 4 batches padded to 32 or 64, 54% added padding; about 2 compiles avoided" in shown
    assert main(["report", str(tmp_path)]) == 0
    assert "4 shapes became 2" in capsys.readouterr().out


def test_the_batches_of_a_step_share_one_length(tmp_path):
    shapes, _ = looped(tmp_path, [text((length, 2)) for length in (5, 9, 5, 40, 70)], accumulation=2)
    assert [width for _, width in shapes] == [32, 32, 64, 64, 128]


def test_a_loaders_error_comes_after_the_batches_before_it(tmp_path):
    class Failing:
        def __iter__(self):
            yield text()
            raise KeyError("theirs")

    taken = []
    with pytest.raises(KeyError, match="theirs"), xla_callbacks.Profiler(xla_repair=True, profiling_dir=tmp_path) as it:
        taken.extend(it.steps(Failing(), accumulation=4))
    assert len(taken) == 1


def test_batches_that_are_not_text_pass_in_silence(tmp_path, caplog):
    batches = [(np.ones((2, 3)), np.ones(2))] * 3
    with xla_callbacks.Profiler(xla_repair=True, profiling_dir=tmp_path) as profiler:
        assert all(batch is batches[0] for batch in profiler.steps(batches))
    assert caplog.messages == []


def shapes_of(batches):
    return [tuple(Array(name, each.shape, str(each.dtype)) for name, each in batch.items()) for batch in batches]


def test_the_advised_call_works_as_it_is_printed():
    batches = [text((length, 2), labels=token_labels) for length in (5, 9, 20, 38)]
    (remedy,) = offered(shapes_of(batches), {}, (24, 40))
    call = words_for(remedy, Trainer.LOOP).partition("collate_fn=")[2]
    collate = eval(call, {"xla_callbacks": xla_callbacks, "collate_fn": dict})
    assert {collate(batch)["input_ids"].shape[1] for batch in batches} == {24, 38}
    assert "--xla_repair" in words_for(remedy, Trainer.HUGGINGFACE)
    assert offered(shapes_of(batches), {"xla_repair": True}, None) == ()


@pytest.mark.parametrize(
    "more",
    [
        {"attention_mask": lambda ids, mask: mask[:, None, None]},
        {"weights": lambda ids, mask: mask * 1.0},
        {"labels": lambda ids, mask: mask * 1.0},
        {"start_positions": np.array([0, 1])},
    ],
)
def test_it_is_not_advised_for_batches_that_it_would_refuse(more):
    batches = [text((length, 2), **more) for length in (5, 9)]
    assert offered(shapes_of(batches), {}, None) == ()
    assert xla_callbacks.static_shapes(lambda given: given)(batches[0]) is batches[0]
