import gzip

import fsspec
import pytest

from tests.unit.traces.builders import Recording, analysed, training, write


def test_the_copies_of_one_capture_count_once(tmp_path):
    session = tmp_path / "plugins/profile/2025_01_01_10_00_00"
    paths = [write(session / "vm.xplane.pb", training().xplane())]
    for name in ("vm.trace.json.gz", "perfetto_trace.json.gz"):
        paths.append(write(session / name, gzip.compress(training().chrome())))
    for given in ([str(tmp_path)], paths, [str(tmp_path), paths[0]]):
        assert [host["file"] for host in analysed(given)["hosts"]] == ["vm.xplane.pb"]


def test_the_latest_session_is_taken_and_the_others_are_named(tmp_path):
    for first in (9, 100):
        write(tmp_path / f"plugins/profile/attempt-001_steps-{first}/vm.xplane.pb", training(first=first).xplane())
    document = analysed([str(tmp_path)])
    assert document["traced_steps"] == [100, 101, 102]
    assert "attempt-001_steps-9" in document["notes"][0]


def test_the_latest_capture_of_each_torch_profiler_worker_is_taken(tmp_path):
    for worker in "ab":
        for first in (1, 5):
            write(tmp_path / f"{worker}.170000000000{first}.pt.trace.json", training(first=first).chrome())
    document = analysed([str(tmp_path)])
    assert (document["traced_steps"], len(document["hosts"])) == ([5, 6, 7], 2)
    assert "2 earlier captures" in document["notes"][0]


def test_files_of_different_captures_are_merged_with_a_warning(tmp_path):
    paths = []
    for hour in (1, 3):
        recording = training(first=hour)
        start = hour * 3600 * 10**9
        recording.stats["Task Environment"] = {"profile_start_time": start, "profile_stop_time": start}
        paths.append(write(tmp_path / f"{hour}.xplane.pb", recording.xplane()))
    document = analysed(paths)
    assert "different steps" in document["notes"][0] and "2 h apart" in document["notes"][1]
    assert [host["name"] for host in document["hosts"]] == ["vm", "vm (2)"]


def test_hosts_merge_from_folders_that_were_copied_side_by_side(tmp_path):
    recordings = [training(), training(load=100), training(load=200), Recording("vm").step(11, 0, 1)]
    for rank, recording in enumerate(recordings):
        write(tmp_path / f"host{3 - rank}/plugins/profile/s/vm_rank-{rank:05}.xplane.pb", recording.xplane())
    document = analysed([str(tmp_path)])
    assert [host["rank"] for host in document["hosts"]] == [0, 1, 2, 3]
    assert document["top_ops"][0]["seconds"] == pytest.approx(9 * 0.09)
    (finding,) = document["findings"]
    assert (finding["kind"], finding["rank"], finding["details"]["hosts"]) == ("input_bound", 2, 2)
    assert any(note.startswith("vm rank 3: The trace has no device events") for note in document["notes"])


def test_a_folder_is_searched_by_content_when_no_name_tells(tmp_path):
    write(tmp_path / "a.json", training().chrome())
    write(tmp_path / "b", gzip.compress(training().xplane()))
    write(tmp_path / "config.json", b'{"layers": 2}')
    assert [host["file"] for host in analysed([str(tmp_path)])["hosts"]] == ["a.json", "b"]


def test_urls_and_progress(tmp_path):
    files = {"a.xplane.pb": training().xplane(), "b.trace.json": training().chrome()}
    for name, data in files.items():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", data)
    calls = []
    document = analysed([f"memory://{tmp_path.name}"], progress=lambda *call: calls.append(call))
    total = sum(map(len, files.values()))
    assert len(document["devices"]) == 2
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, total), (total, total)) and len(set(calls)) > 3
