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
