"""Decides when a probe runs: only for an open question, for a few steps, and a bounded number of times."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from xla_callbacks.base.faults import Faults
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.questions import Question, open_questions
from xla_callbacks.probes.blocking import BlockingProbe
from xla_callbacks.probes.probe import PART, Probe
from xla_callbacks.runtime.protocol import Observable, Runtime
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Phase

_TRIES_PER_QUESTION = 3
_TRIES = 12
_MOST_STEPS, _MOST_STEPS_AROUND_A_DATE = 8, 4
_STEPS_TO_CONFIRM = 2
_LONGEST_WAIT_FOR_A_LINE = 16  # steps


@dataclass
class _Search:
    """A running probe, and what it is to answer."""

    probe: Probe | BlockingProbe
    evidence: Evidence
    questions: list[Question]
    next_step: int

    @property
    def is_done(self) -> bool:
        probe, graphs = self.probe, self.evidence.observations.graphs
        if steps := max(question.steps for question in self.questions):
            return probe.steps >= steps
        is_dated = all(question.step is not None for question in self.questions)
        answers = [
            max(graphs.confirmations, graphs.steps_alike)
            if each.kind is Kind.RECOMPILATION
            else probe.steps_with_a_sign
            for each in self.questions
            if not each.is_a_hunch
        ]
        most_steps = _MOST_STEPS_AROUND_A_DATE if is_dated else _MOST_STEPS
        return not answers or min(answers) >= (1 if is_dated else _STEPS_TO_CONFIRM) or probe.steps >= most_steps


class Prober:
    """Starts and stops the probes of one run."""

    def __init__(self, faults: Faults, silenced: Sequence[str], is_fetching: Callable[[], bool]) -> None:
        self._faults, self._silenced, self._is_fetching = faults, silenced, is_fetching
        self._tries: Counter[tuple[Phase, Hashable]] = Counter()  # None stands for all topics
        self._open: dict[Phase, tuple[Evidence, list[Question]]] = {}
        self._search: _Search | None = None
        self._waiting_since: dict[tuple[Kind, Phase], int] = {}
        self.seconds = 0.0

    @property
    def is_running(self) -> bool:
        return self._search is not None

    def consider(self, evidence: Evidence) -> None:
        """Note what there is to look into."""
        phase = evidence.phase
        questions = [
            question
            for question in open_questions(evidence)
            if self._tries[phase, question.topic] < (1 if question.is_a_hunch else _TRIES_PER_QUESTION)
            and question.kind not in self._silenced
        ]
        if not questions or self._tries[phase, None] >= _TRIES or PART in self._faults:
            self._open.pop(phase, None)
        else:
            self._open[phase] = evidence, questions

    def holds_back(self, finding: Finding) -> bool:
        """Whether a finding should wait a few steps for its line."""
        evidence, questions = self._open.get(finding.phase, (None, []))
        if evidence is None or not any(each.kind is finding.kind and each.step is None for each in questions):
            return False
        since = self._waiting_since.setdefault((finding.kind, finding.phase), evidence.steps)
        return evidence.steps - since < _LONGEST_WAIT_FOR_A_LINE

    def steps_until_wanted(self, phase: Phase, next_step: int) -> int | None:
        """When `start_if_due` or `end_step` must next be called."""
        if self._search is not None:
            return 1
        dates = [1 if each.step is None else each.step - 1 - next_step for each in self._open.get(phase, (None, []))[1]]
        return min((max(1, steps) for steps in dates if steps >= 0), default=None)

    def start_if_due(self, phase: Phase, next_step: int, runtime: Runtime) -> None:
        if self._search is not None or phase not in self._open:
            return
        evidence, questions = self._open[phase]
        # A step early, since two steps are needed to compare graphs.
        if due := [question for question in questions if question.step in (None, next_step + 1, next_step)]:
            self._tries.update((phase, topic) for topic in (None, *(question.topic for question in due)))
            with self._faults.guard(PART):
                self._search = _Search(self._new_probe(runtime, evidence, due, next_step), evidence, due, next_step)
            if self._search is None:
                self._open.clear()

    def _new_probe(
        self, runtime: Runtime, evidence: Evidence, questions: list[Question], next_step: int
    ) -> Probe | BlockingProbe:
        if Observable.BLOCKING_READS in evidence.setup.observable:
            trainer_step = evidence.last_step - evidence.steps + next_step
            return BlockingProbe(runtime, self._faults, evidence.observations, trainer_step, self._is_fetching)
        return Probe(
            runtime,
            self._faults,
            evidence.observations,
            compare_graphs=any(question.kind is Kind.RECOMPILATION for question in questions),
            backward_ops=[op for op in evidence.host_ops if "_backward" in op],
        )

    def end_step(self, phase: Phase, next_step: int, batch: Hashable) -> bool:
        """Returns whether the probe has ended with it."""
        search = self._search
        if search is None or search.evidence.phase is not phase or search.next_step == next_step:
            return False
        search.next_step = next_step
        with self._faults.guard(PART):
            search.probe.end_step(batch)
            if not search.is_done:
                return False
        self.stop()
        return True

    def pause(self) -> None:
        if self._search is not None:
            self._search.probe.pause()

    def resume(self) -> None:
        if self._search is not None:
            with self._faults.guard(PART):
                if self._search.probe.resume():
                    return
            self.stop()

    def stop(self) -> None:
        search, self._search = self._search, None
        if search is None:
            return
        with self._faults.guard(PART):
            search.probe.stop()
        self.seconds += search.probe.seconds
        if search.probe.steps_with_a_sign:
            search.evidence.observations.answered.update(question.topic for question in search.questions)
        self.consider(search.evidence)
