"""The findings of a job: each rank's, said once, and those that only show when ranks are compared."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.ranks.divergence import divergences
from xla_callbacks.diagnosis.ranks.pace import RankPace
from xla_callbacks.diagnosis.ranks.stalls import job_stall, latest_stall
from xla_callbacks.diagnosis.ranks.straggler import stragglers
from xla_callbacks.diagnosis.symptoms import absorb
from xla_callbacks.schema.findings import Finding, in_order
from xla_callbacks.schema.merged import RankDetails, details_of


def job_findings(paces: Sequence[RankPace], missing: Sequence[int], thresholds: Thresholds) -> list[Finding]:
    """`paces` has an entry for each rank that was found. The first rank's settings apply."""
    ranks = [pace.rank for pace in paces]
    lead = ranks[0].summary
    compared = [*stragglers(paces, thresholds), *divergences(ranks, thresholds)]
    findings = [
        worded(finding, lead.trainer, lead.runtime) for finding in compared if finding.kind not in lead.silenced
    ]
    if stalls := latest_stall(ranks):
        findings.append(job_stall(stalls, ranks, missing))
    for rank in ranks:
        own = (finding for finding in rank.summary.findings if finding is not stalls.get(rank.number))
        findings += [replace(finding, rank=rank.number) for finding in own]
    return in_order(_folded(absorb(findings)))


def _folded(findings: list[Finding]) -> list[Finding]:
    """A finding that several ranks have becomes the worst rank's. They lose time side by side, so costs do not add."""
    folded = []
    alike = defaultdict(list)
    for finding in findings:
        if details_of(finding, RankDetails).ranks:  # it is about the whole job already
            folded.append(finding)
        else:
            alike[finding.identity].append(finding)
    for group in alike.values():
        worst, ranks = in_order(group)[0], {finding.rank or 0 for finding in group}
        folded.append(replace(worst, details=worst.details | {"ranks": sorted(ranks)}))
    return folded
