"""`xla-callbacks report`."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.unit.documents import job, summary, write_folder
from tests.unit.report.examples import pod, sick, trace_entry
from xla_callbacks.cli.main import main
from xla_callbacks.storage.stores import LocalStore


def write_trace(path):
    """A TPU that spends 90 of 100 ms in an all-reduce."""
    names = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "/device:TPU:0"}},
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "XLA Ops"}},
    ]
    ops = [
        {"ph": "X", "pid": 1, "tid": 1, "name": f"{name}.1", "ts": start, "dur": length, "args": {"hlo_category": name}}
        for name, start, length in (("convolution", 0, 10_000), ("all-reduce", 10_000, 90_000))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": names + ops}))
    return str(path)


def test_a_run_with_problems_is_still_status_0(tmp_path, capsys):
    assert main(["report", write_folder(tmp_path, [sick()])]) == 0
    out = capsys.readouterr().out
    assert out.startswith("The run keeps compiling") and "train.py:42" in out


def test_json_is_alone_on_stdout_and_merges_folders(tmp_path, capsys):
    first, second = (write_folder(tmp_path / str(rank["rank"]), [rank]) for rank in job(2))
    page = tmp_path / "page.html"
    assert main(["report", first, "--json", second, "--html", str(page)]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["ranks"] == [0, 1] and str(page) in err
    assert "<h1>No problem found</h1>" in page.read_text(encoding="utf-8")


def test_a_page_can_go_to_a_bucket(tmp_path):
    url = f"memory://{tmp_path.name}/page.html"
    assert main(["report", write_folder(tmp_path, [summary()]), "--html", url]) == 0
    assert fsspec.filesystem("memory").cat_file(url).startswith(b"<!doctype html>")


def test_a_trace(tmp_path, capsys):
    assert main(["report", write_trace(tmp_path / "a.trace.json")]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Collectives take much of the step") and "all-reduce.1" in out


def test_a_tensorboard_folder_comes_with_the_command_that_opens_it(tmp_path, capsys):
    write_trace(tmp_path / "plugins" / "profile" / "session" / "host.trace.json")
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith(f"xprof --logdir {tmp_path}\n")


def test_a_runs_waiting_trace_is_analysed_and_a_lost_one_is_a_note(tmp_path, capsys):
    present, lost = trace_entry(), trace_entry(first_step=21)
    write_trace(tmp_path / present["path"])
    assert main(["report", "--json", write_folder(tmp_path, [summary(traces=[present, lost])])]) == 0
    run = json.loads(capsys.readouterr().out)
    assert [found["kind"] for found in run["findings"] if found["severity"] != "info"] == ["collective_bound"]
    assert "steps-21-23" in run["notes"][0]


@pytest.mark.parametrize(("settings", "kinds"), [({}, ["straggler"]), ({"thresholds.bound_fraction": "inf"}, [])])
def test_a_run_is_judged_by_its_own_thresholds(settings, kinds, tmp_path, capsys):
    assert main(["report", "--json", pod(tmp_path, 3, slow=1, settings=settings)]) == 0
    assert [found["kind"] for found in json.loads(capsys.readouterr().out)["findings"]] == kinds


def test_a_saved_report_reads_the_same(tmp_path, capsys):
    main(["report", "--json", write_folder(tmp_path / "run", job(2))])
    (saved := tmp_path / "saved.json").write_text(first := capsys.readouterr().out)
    assert main(["report", "--json", str(saved)]) == 0
    assert capsys.readouterr().out == first


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nowhere"], "nowhere"),
        (["empty.xplane.pb"], "empty"),
        (["run", "a.trace.json"], "either run folders or traces"),
        (["run", "--html", "nowhere/page.html"], "cannot write"),
        (["run", "--html", "a.trace.json"], "looks like an input"),
        (["huge"], "too large"),
        (["bare"], "found no run folder, and "),
        (["edited"], "events[0].start_seconds"),
    ],
)
def test_unusable_input_is_one_line(arguments, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "run", [summary()])
    write_folder(
        tmp_path / "edited", [summary(events=[{"kind": "other", "step": 1, "start_seconds": "soon", "seconds": 1}])]
    )
    write_folder(tmp_path / "huge", [summary(steps=10**400, counts={"compiles": 10**400})])
    (tmp_path / "bare").mkdir()
    write_trace(tmp_path / "a.trace.json")
    (tmp_path / "empty.xplane.pb").touch()
    assert main(["report", *arguments]) == 2
    out, err = capsys.readouterr()
    assert out == "" and said in err and err.count("\n") == 1


def test_a_run_with_its_own_thresholds_is_read_once(tmp_path, monkeypatch):
    read, names = LocalStore.read, []
    monkeypatch.setattr(LocalStore, "read", lambda store, name: names.append(name) or read(store, name))
    assert main(["report", pod(tmp_path, 3, settings={"thresholds.bound_fraction": 0.3})]) == 0
    assert names.count("ranks/attempt-001/rank-00002/summary.json") == 1


def test_a_damaged_threshold_is_unusable_input(tmp_path, capsys):
    assert main(["report", pod(tmp_path, 2, settings={"thresholds.bound_fraction": "much"})]) == 2
    assert "thresholds in the run's settings are damaged" in capsys.readouterr().err


class Guarded(LocalFileSystem):
    """The local disk, behind a login in the URL."""

    protocol = "guarded"

    def __init__(self, password=None, **options):
        if password != "hunter2":
            raise PermissionError("wrong password")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": urlsplit(url).password}

    @classmethod
    def _strip_protocol(cls, url):
        return urlsplit(url).path

    def _open(self, path, *arguments, **options):
        if "steps-21" in path:
            raise RuntimeError("me:hunter2 may not read this")
        return super()._open(path, *arguments, **options)


def test_traces_are_opened_with_the_login_and_shown_without(tmp_path, capsys):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    entries = [trace_entry(), trace_entry(first_step=21)]
    for entry in entries:
        write_trace(tmp_path / entry["path"])
    folder = write_folder(tmp_path, [summary(traces=entries)])
    assert main(["report", "--json", f"guarded://me:hunter2@host{folder}"]) == 0
    run = json.loads(out := capsys.readouterr().out)
    assert run["traces"][0]["analysis"]["devices"] and run["traces"][0]["url"].startswith("guarded://***@host/")
    assert "may not read" in run["notes"][0] and "hunter2" not in out


@pytest.mark.parametrize("name", ["profile.json", "summary.json", "trace.json", "saved"])
def test_a_file_is_told_by_its_content(name, tmp_path, capsys):
    (saved := tmp_path / name).write_text(json.dumps(summary(), sort_keys=True))
    for path, kind in ((str(saved), "run"), (write_trace(tmp_path / "other" / name), "trace")):
        assert main(["report", "--json", path]) == 0
        assert json.loads(capsys.readouterr().out)["type"] == kind


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("summary.json", "", "summary.json is empty\n"),
        ("summary.json", '{"ty', "is cut short or is not JSON"),
        ("summary.json", '{"accuracy": 1}', "is not the summary"),
        ("baseline.json", '{"type": "run", "form', "is cut short or is not JSON"),
    ],
)
def test_a_damaged_summary_is_not_taken_for_a_trace(name, content, said, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    assert main(["report", str(tmp_path / name)]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_parent_stands_for_its_only_run_and_lists_several(in_a_bucket, tmp_path, capsys):
    def report():
        if in_a_bucket:
            fsspec.filesystem("memory").put(f"{tmp_path}/", parent, recursive=True)
        return main(["report", "--json", parent]), *capsys.readouterr()

    parent = f"memory://{tmp_path.name}" if in_a_bucket else str(tmp_path)
    first, second = (tmp_path / f"version_{n}/_xla_profile" for n in range(2))
    write_folder(first, job(2))
    for folder in (first, second):
        write_trace(folder / trace_entry()["path"])
    (first / "earlier/attempt-001").mkdir(parents=True)
    (first / "earlier/attempt-001/summary.json").write_text(json.dumps(summary()))
    (tmp_path / "version_1/summary.json").write_text('{"accuracy": 0.9}')
    assert json.loads(report()[1])["ranks"] == [0, 1]

    (second / "summary.json").write_text(json.dumps(summary()))
    status, _, said = report()
    assert status == 2 and f"2 run folders: {parent}/version_0/_xla_profile, {parent}/version_1/_xla_profile." in said


def test_check_and_compare_take_a_parent_folder(tmp_path, capsys):
    before, after = (str(tmp_path / name) for name in "ab")
    for name in "ab":
        write_folder(tmp_path / name / "logs/version_0/_xla_profile", [summary()])
    assert (main(["check", after, "--max-compiles", "0"]), main(["compare", before, after])) == (0, 0)
    assert "went from 80 to 80" in capsys.readouterr().out
    assert main(["check", str(tmp_path)]) == 2 and "holds 2 run folders" in capsys.readouterr().err


def test_check_and_compare_take_traces(tmp_path, capsys):
    write_trace(tmp_path / "a.trace.json")
    assert main(["check", str(tmp_path), "--fail-on", "warning"]) == 1 and "collective_bound" in capsys.readouterr().out
    traces = str(Path(__file__).parents[2] / "stored/format-1/plugins")
    assert main(["check", traces, "--max-compiles", "9"]) == 1 and "(this is only a trace)" in capsys.readouterr().out
    assert main(["compare", traces, traces]) == 0 and capsys.readouterr().out.startswith("No change")
