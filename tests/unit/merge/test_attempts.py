import json
import shutil

import pytest

from tests.unit.documents import STARTED_AT, job, merged, write_folder
from xla_callbacks.base.errors import InputError


def part(world_size, number, *, resumed=True):
    """The job's part `number`. Each starts a minute after the one before, and takes more steps."""
    first_step = 100 * number if resumed else 1
    return job(world_size, 10 * number, first_step=first_step, started_at=STARTED_AT + 60 * number, attempt=number)


def skewed(document, seconds):
    return document | {key: document[key] + seconds for key in ("started_at", "updated_at")}


def outline(run):
    return [attempt["steps"] for attempt in run["attempts"]], {row["rank"]: row["steps"] for row in run["rank_table"]}


@pytest.fixture(params=[True, False], ids=["resumed", "from the start"])
def parts(request):
    return [part(2, number, resumed=request.param) for number in (1, 2, 3)]


@pytest.mark.parametrize("skew", [0, 70, -3600])
def test_parts_are_in_order_whatever_the_clocks(tmp_path, parts, skew):
    run = merged([write_folder(tmp_path, [rank for zero, one in parts for rank in (zero, skewed(one, skew))])])
    assert outline(run) == ([10, 20, 30], {0: 30, 1: 30})
    assert ["clocks" in note for note in run["notes"]] == [True] * (skew == -3600)


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_replaced_host_starts_again_at_one(tmp_path, parts, replaced):
    kept = write_folder(tmp_path / "kept", [ranks[1 - replaced] for ranks in parts])
    new = write_folder(tmp_path / "new", [skewed(parts[2][replaced], 5) | {"attempt": 1}])
    old = write_folder(tmp_path / "old", [ranks[replaced] for ranks in parts[:2]])
    for folders in ([kept, new], [new, old, kept]):
        assert outline(merged(folders)) == ([10, 20, 30], {0: 30, 1: 30})


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_missed_the_restart_is_missing_and_not_taken_from_before(tmp_path, parts, absent):
    run = merged([write_folder(tmp_path, [*parts[0], parts[1][1 - absent]])])
    assert (outline(run), run["missing_ranks"]) == (([10, 20], {1 - absent: 20}), [absent])


def test_a_damaged_latest_summary_is_not_replaced_by_an_older_one(tmp_path, parts):
    write_folder(tmp_path, [*parts[0], *parts[1]])
    (tmp_path / "ranks/attempt-002/rank-00001/summary.json").write_text("")
    assert outline(merged([tmp_path])) == ([10, 20], {0: 20})


def test_a_job_that_shrinks_and_grows(tmp_path):
    write_folder(tmp_path, [*part(3, 1, resumed=False), *part(2, 2, resumed=False)])
    assert outline(merged([tmp_path])) == ([10, 20], {0: 20, 1: 20})
    grown = zip(part(4, 3, resumed=False), (3, 3, 2, 1), strict=True)
    write_folder(tmp_path, [rank | {"attempt": attempt} for rank, attempt in grown])
    run = merged([tmp_path])
    assert outline(run) == ([10, 20, 30], dict.fromkeys(range(4), 30))
    assert [attempt["world_size"] for attempt in run["attempts"]] == [3, 2, 4]


def test_the_step_it_resumed_from_places_a_replaced_host_with_a_wrong_clock(tmp_path):
    late = skewed(part(2, 2)[1], -86_400) | {"attempt": 1}
    assert outline(merged([write_folder(tmp_path, [part(2, 1)[0], part(2, 2)[0], late])]))[1] == {0: 20, 1: 20}


def test_an_earlier_attempt_opens_with_its_own_ranks(tmp_path, parts):
    write_folder(tmp_path, [rank for ranks in parts for rank in ranks])
    earlier = tmp_path / "earlier/attempt-002"
    earlier.mkdir(parents=True)
    shutil.copy(tmp_path / "ranks/attempt-002/rank-00000/summary.json", earlier)
    for path in (earlier, earlier / "summary.json"):
        assert outline(merged([path])) == ([10, 20], {0: 20, 1: 20})


def stale(run):
    return [note.partition(" ")[0] for note in run["notes"] if " stale: " in note]


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (1, 4)])
@pytest.mark.parametrize("restarts", [0, 1])
def test_separate_runs_are_refused(tmp_path, sizes, restarts):
    first = write_folder(tmp_path / "a", [rank for n in range(restarts + 1) for rank in part(sizes[0], n + 1)])
    second = write_folder(tmp_path / "b", job(sizes[1], started_at=STARTED_AT + 5))
    (saved := tmp_path / "saved.json").write_text(json.dumps(merged([second])))
    for paths in ([first, second], [second, first], [first, saved]):
        with pytest.raises(InputError, match="are separate runs") as error:
            merged(paths)
        assert all(str(path) in str(error.value) for path in paths)


def test_the_hosts_of_two_pods_are_refused(tmp_path):
    ranks = [*job(2), *job(2, started_at=STARTED_AT + 5)]
    with pytest.raises(InputError, match="are separate runs"):
        merged([write_folder(tmp_path / str(n), [rank]) for n, rank in enumerate(ranks)])


@pytest.mark.parametrize("behind", [0, 1])
def test_a_stale_folder_of_one_host_is_named(tmp_path, parts, behind):
    old = write_folder(tmp_path / "old", [parts[0][behind]])
    fresh = [write_folder(tmp_path / str(rank), [ranks[rank] for ranks in parts]) for rank in (0, 1)]
    run = merged([old, fresh[1 - behind]])
    assert (run["missing_ranks"], stale(run)) == ([behind], [old])
    run = merged([old, *fresh])
    assert (outline(run), stale(run)) == (([10, 20, 30], {0: 30, 1: 30}), [old])
    assert stale(merged(fresh)) == []


def test_an_older_copy_of_a_whole_folder_is_stale(tmp_path, parts):
    old = write_folder(tmp_path / "old", parts[0])
    run = merged([old, write_folder(tmp_path / "new", [*parts[0], *parts[1]])])
    assert (outline(run), stale(run)) == (([10, 20], {0: 20, 1: 20}), [old])


def test_a_folder_that_was_copied_before_the_end_is_named(tmp_path):
    early = write_folder(tmp_path / "early", job(2, 20, status="running")[1:])
    run = merged([write_folder(tmp_path / "late", job(2)[:1]), early])
    assert (run["ranks"], stale(run)) == ([0, 1], [early])
