"""A live run writes through s3fs to moto's server on loopback."""

import logging
import re
import tempfile

import pytest

from tests.xla.faults.training import BATCH, STEPS, assert_unharmed, eventually, train
from tests.xla.harness import fresh
from xla_callbacks.merge.run import load_run

pytest.importorskip("moto.server")
pytest.importorskip("s3fs")

URL = "s3://bucket/run"


def with_a_bucket(spools, outage):
    import fsspec

    from tests.unit.storage.test_bucket import Server, point_at
    from xla_callbacks.base.faults import log

    tempfile.tempdir, server, warned = spools, Server(), []
    log.addFilter(lambda record: warned.append(record) or True)
    # aiohttp leaves a traceback of its own when the server goes away in the middle of a request.
    logging.getLogger("asyncio").addFilter(lambda record: "ClientRequest.write_bytes" not in record.getMessage())
    server.start()
    point_at(pytest.MonkeyPatch(), server.port)
    bucket = fsspec.filesystem("s3", use_listings_cache=False)
    bucket.mkdir("bucket")

    def stop():
        eventually(lambda: bucket.exists(f"{URL}/summary.json"))
        server.stop()

    def restart():
        eventually(lambda: warned)
        server.start()

    run = train({"lasting": {6: stop}, "passing": {6: stop, 20: restart}}[outage], profiling_dir=URL)
    if outage == "lasting":
        server.start()
    run.stored = load_run([URL])
    run.files = bucket.find(URL)
    return run


def test_the_whole_run_arrives_after_an_outage(tmp_path):
    outcome = fresh(with_a_bucket, str(tmp_path), "passing")

    assert_unharmed(outcome, f"cannot write to {URL}")
    stored = outcome.value.stored
    assert (stored.status, stored.samples) == ("finished", STEPS * BATCH) and stored.traces[0].analysis
    assert {f"bucket/run/{stored.traces[0].path}", "bucket/run/report.html"} <= set(outcome.value.files)
    assert list(tmp_path.glob("xla-callbacks-*")) == []


def test_when_the_server_stays_away_the_local_copy_is_whole(tmp_path):
    outcome = fresh(with_a_bucket, str(tmp_path), "lasting")

    assert_unharmed(outcome, f"cannot write to {URL}")
    copy = load_run([re.search(r"kept in (\S+)\. ", outcome.warnings[0])[1]])
    assert (copy.status, copy.samples, len(copy.traces)) == ("finished", STEPS * BATCH, 1)
    assert outcome.value.stored.status == "running"
