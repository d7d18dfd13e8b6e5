"""`load_run`, its tables, and runs and profilers as the values of cells."""

import html
import json
import pickle
import re
import subprocess
import sys

import fsspec
import pytest

from tests.unit.documents import job, summary, write_folder
from tests.unit.manual import ROOT
from tests.unit.memory_errors import ALLOCATING
from tests.unit.report.examples import MARKUP, eventful, pod, sick
from xla_callbacks import Profiler, load_run
from xla_callbacks.cli.main import main
from xla_callbacks.schema import codec
from xla_callbacks.schema.names import STEP_PARTS

STORED = ROOT / "tests" / "stored"
FOLDERS = [STORED / "format-1", *sorted((STORED / "real").iterdir())]
TABLES = ["windows", "findings", "compiles", "ranks"]
PARTS = [f"{part}_seconds" for part in STEP_PARTS]


def documented_columns(name):
    (row,) = re.findall(rf"^\| `{name}` \|.*\|(.*)\|$", (ROOT / "docs" / "python.md").read_text(), re.MULTILINE)
    return row.replace("the parts", ", ".join(PARTS)).replace("`", "").strip().split(", ")


def page_in(cell):
    return html.unescape(re.search(r'srcdoc="([^"]*)"', cell)[1])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_is_what_report_prints_and_has_flat_tables(folder, capsys):
    run = load_run(folder)
    assert main(["report", str(folder), "--json"]) == 0
    printed, loaded = json.loads(capsys.readouterr().out), codec.as_dict(run)
    assert loaded.pop("location") == str(folder)
    assert loaded | {"liveness": None} == printed | {"liveness": None}  # that moves with the clock
    for name in TABLES:
        for row in run.table(name):
            assert list(row) == documented_columns(name)
            assert {type(value) for value in row.values()} <= {str, int, float, type(None)}
    assert sum(row["steps"] for row in run.table("windows")) == run.steps
    assert [row["kind"] for row in run.table("findings")] == [finding.kind for finding in run.findings]
    assert pickle.loads(pickle.dumps(run)) == run


def test_the_figures_of_a_pod(tmp_path):
    run = load_run(pod(tmp_path, 4, slow=2))
    windows, ranks = run.table("windows"), run.table("ranks")
    assert [row["samples"] for row in windows] == [4 * 8 * 10] * 4
    assert windows[1]["tokens_per_second"] == pytest.approx(4 * 8 * 128 / 0.198)
    assert [row["input_seconds"] for row in ranks] == pytest.approx([0.002, 0.002, 0.1, 0.002])
    for rows, whole in ((windows, "seconds"), (ranks, "step_seconds")):
        assert [sum(row[part] for part in PARTS) for row in rows] == pytest.approx([row[whole] for row in rows])
    assert repr(run).startswith(f"<Run {str(tmp_path)!r}: finished, 40 steps, 4 ranks, 162 samples/s steady, problems:")


def test_a_finding_has_its_costliest_line(tmp_path):
    run = load_run(write_folder(tmp_path, [sick()]))
    rows = [(row["site"], row["source"]) for row in run.table("findings")]
    assert rows == [(None, None), ("train.py:42", "losses.append(loss.item())"), (None, None)]
    assert repr(run.findings[1]) == "<Finding warning host_sync: 'a device value is read in mid-step, once per step'>"


def test_compiles_by_cause_and_those_of_a_run_that_knew_no_causes(tmp_path):
    assert load_run(write_folder(tmp_path / "new", [eventful()])).table("compiles") == [
        {"cause": "first_step", "count": 2, "seconds": 0.5, "first_step": 1},
        {"cause": "evaluation", "count": 39, "seconds": 1.0, "first_step": None},
    ]
    old = load_run(write_folder(tmp_path / "old", [summary(evaluation={"compiles": 3})]))
    assert old.table("compiles") == [{"cause": "unknown", "count": 5, "seconds": None, "first_step": None}]


def test_a_run_that_has_long_been_silent_is_not_called_running():
    assert ": probably killed, 36 steps" in repr(load_run(STORED / "real" / "killed"))


def test_a_wrong_table_names_the_right_ones():
    with pytest.raises(ValueError, match=r"only windows, findings, compiles, ranks; did you mean windows\?"):
        load_run(FOLDERS[0]).table("window")


def test_every_way_to_name_a_run(tmp_path):
    first, second = job(2)
    folder = write_folder(tmp_path / "out" / "deep" / "run", [first, second])
    (saved := tmp_path / "saved.json").write_bytes(codec.encoded(load_run(folder)))
    memory = fsspec.filesystem("memory")
    memory.put(folder, url := f"memory://{tmp_path.name}", recursive=True)
    hosts = write_folder(tmp_path / "a", [first]), write_folder(tmp_path / "b", [second])
    for paths in (
        [folder],
        [f"{folder}/summary.json"],
        [f"file://{folder}"],
        [tmp_path / "out"],
        [saved],
        [url],
        hosts,
    ):
        assert load_run(*paths).ranks == [0, 1]
    memory.rm(url, recursive=True)


def test_a_log_that_ran_out_of_memory_is_a_run(tmp_path):
    (log := tmp_path / "job.log").write_text(f"RuntimeError: {ALLOCATING}")
    run = load_run(log)
    assert [row["kind"] for row in run.table("findings")] == ["out_of_memory"]
    assert run.table("windows") == run.table("compiles") == [] and "ran out of memory" in page_in(run._repr_html_())


@pytest.mark.parametrize(
    ("path", "kind", "message"),
    [
        ("typo", FileNotFoundError, "typo does not exist"),
        ("memory://no-such-run", FileNotFoundError, "no-such-run does not exist"),
        ("no-such-protocol://user:hunter2@host/run", OSError, "cannot read"),
        ("", ValueError, "an empty one"),
        ("empty", ValueError, "empty holds no run"),
        (STORED / "format-1" / "plugins", ValueError, "A trace by itself is read by `xla-callbacks report`"),
        (STORED / "real", ValueError, "run folders: .* Name one"),
        ("cut", ValueError, "summary.json is cut short"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_a_wrong_path_says_what_is_wrong(path, kind, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "cut"):
        (tmp_path / name).mkdir()
    (tmp_path / "cut" / "summary.json").write_text('{"type": "run", "for')
    with pytest.raises(kind, match=message) as raised:
        load_run(path)
    assert type(raised.value) is kind and "hunter2" not in str(raised.value)


def test_it_imports_neither_torch_nor_pandas():
    code = f"""import sys, xla_callbacks
run = xla_callbacks.load_run({str(FOLDERS[0])!r})
run._repr_html_(), [run.table(name) for name in {TABLES}]
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "IPython"} & set(loaded)


def test_users_text_stays_text(tmp_path):
    run = load_run(write_folder(tmp_path / '"><img src=x>', [eventful(MARKUP) | {"status": MARKUP}]))
    for markup in (cell := run._repr_html_(), page_in(cell)):
        assert "<script" not in markup and "<img" not in markup and "\x1b" not in markup
    assert "&lt;script&gt;alert(1)" in page_in(cell) and repr(run).isprintable()


def test_a_profiler_shows_itself_before_during_and_after_a_run(tmp_path):
    profiler = Profiler(profiling_dir=tmp_path, profiling_steps=0)
    assert profiler._repr_html_() is None and repr(profiler).startswith("<Profiler: no run has begun")
    with profiler:
        for step, _ in enumerate(profiler.steps([[1]] * 5)):
            if step == 3:
                assert "<li>3 steps</li>" in page_in(profiler._repr_html_())
                assert repr(profiler).startswith("<Profiler: running, 3 steps")
    assert "<li>5 steps</li>" in (page := page_in(profiler._repr_html_())) and str(tmp_path) in page
    assert repr(profiler).startswith("<Profiler: finished, 5 steps")


def test_a_profiler_shows_all_ranks_of_the_run_that_its_copies_made(tmp_path):
    write_folder(tmp_path, job(2))
    profiler = Profiler(profiling_dir=tmp_path)
    assert profiler._repr_html_() is None  # that run is older than the profiler
    write_folder(tmp_path, job(2, started_at=profiler._created_at + 1))
    assert "<li>2 ranks</li>" in page_in(profiler._repr_html_())


def test_the_tables_of_a_run_that_only_evaluated_count_its_batches(tmp_path):
    groups = [{"batches": 4, "seconds": 0.5, "samples_per_second": 128.0}] * 3
    done = {"batches": 30, "samples": 480, "seconds": 5.0, "windows": groups}
    run = load_run(write_folder(tmp_path, [summary([], rank=rank, world_size=2, evaluation=done) for rank in (0, 1)]))
    assert [(row["steps"], row["samples"]) for row in run.table("ranks")] == [(30, 240)] * 2
    rows = run.table("windows")
    assert [(row["steps"], row["samples"], row["step_seconds"]) for row in rows] == [(4, 64, 0.125)] * 3
    assert list(rows[0]) == documented_columns("windows") and rows[0]["first_step"] is None
