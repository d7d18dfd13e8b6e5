"""What a job says of itself, and how often. The watchdog looks when the test says so."""

import pytest

from tests.unit.simulation import EVAL, TRAIN, Job
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.schema.live import EpochProgress, LivePhase, RankProgress
from xla_callbacks.schema.names import Pause
from xla_callbacks.schema.records import LoaderFacts
from xla_callbacks.session.watchdog import Watchdog
from xla_callbacks.storage.heartbeat import HeartbeatSchedule


class Watched(Job):
    def __init__(self, **options):
        super().__init__(**options)
        self.watchdog = Watchdog(self.session, lambda is_new: None)

    def after(self, seconds):
        for _ in range(seconds):
            self.device.now += 1
            self.watchdog.look()
        self.watchdog.look()
        return self.watchdog._tracker.current(self.watchdog.trainer_step())


@pytest.mark.parametrize("silence", [(), ("stall",)])
def test_each_phase_is_known_with_its_length_even_if_stalls_are_silenced(silence):
    def assert_phase(seconds, phase, lasted):
        progress = job.after(seconds)
        assert (progress.phase, progress.phase_seconds) == (phase, pytest.approx(lasted, abs=1))

    job = Watched(profiling_silence=silence, thresholds=Thresholds(stall_factor=0))
    assert_phase(5, "starting", 5)
    job.fetch()
    job.device.is_compiling = lambda: True
    assert_phase(900, "compiling", 900)
    del job.device.is_compiling
    job.end_step()
    job.steps(20).fetch()
    assert_phase(20, "training", 20)
    assert_phase(40, "stalled", 60)
    assert (job.after(0).stalled_in, job.after(0).step, job.session.stall is None) == ("step", 21, bool(silence))
    job.end_step()
    job.step()
    assert_phase(0, "training", 0)
    for kind, phase in ((Pause.SAVING, "saving"), (EVAL, "evaluating"), (Pause.OTHER, "paused")):
        job.events.pause_begin(kind)
        assert_phase(100, phase, 100)
        job.events.pause_end()


def test_a_busy_job_is_not_asked_about_compiles():
    job = Watched().steps(20)
    job.device.is_compiling = job.device.finished_executions = None
    assert job.after(0).phase == "training"


def test_a_loop_without_a_plan_counts_through_its_epoch():
    job = Watched()
    job.session.setup.loaders[TRAIN] = LoaderFacts(TRAIN, length=30)
    job.steps(30).fetch()
    job.recorder.drop_batch()
    job.events.end_epoch()
    job.steps(8).fetch()
    assert job.after(0).epoch == EpochProgress(2, 8, 30)


def test_a_running_evaluation_has_a_rate_without_its_compile():
    job = Watched()
    job.session.setup.loaders[EVAL] = LoaderFacts(EVAL, length=500)
    job.events.pause_begin(EVAL)
    job.step(trace=0.1, compile=60.0)
    for _ in range(5):
        job.steps(10, trace=0.1).after(0)
    running = job.after(0).evaluation
    assert (running.batches, running.total_batches, len(running.curve)) == (pytest.approx(50, abs=2), 500, 5)
    assert running.recent_samples / running.recent.seconds == pytest.approx(80, rel=0.02)


@pytest.mark.parametrize(
    ("main", "is_local", "steady", "changing"),
    [(True, True, 1800, 1800), (True, False, 600, 1800), (False, False, 129, 360)],
)
def test_the_writes_of_an_hour_are_few_however_the_phase_changes(main, is_local, steady, changing):
    def writes(phase_at):
        schedule = HeartbeatSchedule(main=main, is_local=is_local)
        rounds = ((RankProgress(phase=phase_at(now), phase_seconds=0.0), now) for now in range(0, 3600, 2))
        return sum(schedule.take_turn(progress, 0.0, now) for progress, now in rounds)

    assert writes(lambda now: LivePhase.TRAINING) == steady
    assert writes(lambda now: LivePhase(str(now))) == changing


def test_a_summary_is_renewed_inside_a_window_only_if_steps_have_ended():
    schedule = HeartbeatSchedule(main=True, is_local=True)
    at_5, at_6 = (RankProgress(phase=LivePhase.TRAINING, phase_seconds=0.0, step=step) for step in (5, 6))
    schedule.note_summary(at_5, 0.0)
    assert [schedule.is_summary_behind(*each) for each in ((at_6, 9), (at_6, 10), (at_5, 1000))] == [False, True, False]
