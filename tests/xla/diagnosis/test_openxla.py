"""What Dynamo knows explains the recompiles under torch.compile(backend="openxla")."""

from importlib.metadata import version

import pytest

from tests.torch_runtime.compile_cases import BREAKS, RECOMPILES, run
from tests.xla.harness import alarms, fresh


@pytest.mark.parametrize("name", ["a number", "the batch"])
def test_a_recompile_has_its_cause_and_a_fix_that_works(name):
    case = RECOMPILES[name]
    before, after = (fresh(run, *script, on_xla=True).value for script in (case[:2], case[-2:]))
    (finding,) = (each for each in alarms(before["summary"]) if each["kind"] == "recompilation")
    assert (before["summary"]["runtime"], before["summary"]["steps"], finding["details"]["limit_step"]) == (
        "xla",
        20,
        9,
    )
    assert (case.says in finding["message"], case.fix in finding["fix"]) == (True, True)
    # Before torch 2.9, a guard does not name its line.
    lines = [case.line, *["def forward(self, x):"] * version("torch").startswith(("2.7.", "2.8."))]
    assert [site["source"] in lines for site in finding["sites"]] == [True]
    assert after["results"] == pytest.approx(before["results"], rel=1e-4)
    assert alarms(after["summary"]) == []


def test_a_graph_break_has_its_line():
    case = BREAKS["a print"]
    findings = fresh(run, case.before, case.step, on_xla=True).value["summary"]["findings"]
    assert [each["sites"][0]["source"] for each in findings if each["kind"] == "graph_break"] == [case.line]
