import itertools

import pytest

from tests.unit.traces.builders import analysed, write


@pytest.fixture(params=["xplane", "chrome"])
def analyse(request, tmp_path):
    """Analyse a recording. Each test runs once for each format, since both must give the same answers."""
    numbers = itertools.count()

    def run(recording, **options):
        path = write(tmp_path / f"trace-{next(numbers)}", getattr(recording, request.param)())
        return analysed([path], **options)

    return run


@pytest.fixture
def analyse_xplane(tmp_path):
    """For what a JSON export leaves out: a chip's peaks, and the compiled programs."""
    return lambda recording, **options: analysed([write(tmp_path / "t.xplane.pb", recording.xplane())], **options)
