import time

import pytest

from tests.xla.account import jobs
from tests.xla.harness import fresh, read_summary

STEPS, EVERY = 12, 4


def with_sleeps(front_end):
    import torch
    import torch_xla.debug.metrics as met

    began, watch = time.perf_counter(), jobs.Stopwatch()

    def collate(samples):
        watch.sleep("input", 0.02)
        return torch.utils.data.default_collate(samples)

    watch.sleep("start_up", 0.3)
    model = jobs.model_with(lambda trains: watch.sleep(*(("training", 0.03) if trains else ("evaluation", 0.4))))
    job = getattr(jobs, front_end)
    job(model, jobs.rows(STEPS * jobs.BATCH), collate=collate, every=EVERY, save=lambda: watch.sleep("saving", 0.1))
    summary = read_summary("run")
    # Lightning compiles a few small graphs before the run begins, and those are start-up.
    compiled = sum(length for ended, length in met.metric_data("CompileTime")[2] if ended > summary["started_at"])
    return summary, dict(watch), compiled * 1e-9, time.perf_counter() - began


@pytest.mark.parametrize("front_end", ["loop", "lightning", "huggingface"])
def test_every_sleep_is_in_its_part(front_end):
    outcome = fresh(with_sleeps, front_end)
    summary, slept, compiled, elapsed = outcome.value
    clock = summary["wall_clock"]
    parts, tolerance = clock["parts"], 0.01 * clock["seconds"]
    assert (outcome.warnings, clock["begins_with"], clock["ends_with"]) == ([], "process", "run")
    assert sum(parts.values()) == pytest.approx(clock["seconds"])
    assert clock["goodput_fraction"] == pytest.approx(parts["training"] / clock["seconds"])
    assert clock["seconds"] == pytest.approx(elapsed, abs=1.0)  # the process began before the stopwatch
    hidden = summary["time"]["device_busy_seconds"]  # at most: the device may still run the last graph meanwhile
    assert hidden < compiled
    assert compiled - hidden - tolerance <= parts["compile"] <= compiled + tolerance
    slept["other" if front_end == "loop" else "saving"] = slept.pop("saving")
    if front_end == "huggingface":  # its loader sleeps in a thread of its own, while steps run
        del slept["input"]
    # Each part also has the real work of its phase, so only a sleep in the wrong part can fail this.
    short = {part: seconds - parts[part] for part, seconds in slept.items() if parts[part] < seconds - tolerance}
    assert sum(short.values()) <= summary["overhead"]["hooks_seconds"], (short, parts)
    (evaluation,) = (each for each in summary["findings"] if each["topic"] == "evaluation")
    assert (evaluation["kind"], evaluation["count"], evaluation["details"]["interval_steps"]) == ("pause_bound", 3, 4)
    assert "the first, which compiled" in evaluation["message"]
    screen = outcome.output[outcome.output.rindex("xla-callbacks ·") :].splitlines()
    assert sum(line.startswith("Wall clock") for line in screen) == 1


def stopped_early():
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            control.should_training_stop = state.global_step == 8

    jobs.huggingface(jobs.model_with(), jobs.rows(40), callbacks=[Stop()], max_steps=1000)
    first = read_summary("run")
    time.sleep(0.3)
    began = time.perf_counter()
    jobs.loop(jobs.model_with(), jobs.rows(8))
    return first, read_summary("run"), time.perf_counter() - began


def test_a_trial_is_projected_and_a_second_run_has_its_own_clock():
    first, second, elapsed = fresh(stopped_early).value
    plan = first["projection"]
    assert (plan["total_steps"], plan["remaining_steps"]) == (1000, 992) and "projection" in first["estimated"]
    assert 0 < plan["training_seconds_to_finish"] <= plan["seconds_to_finish"]
    assert second["projection"] is None
    assert second["wall_clock"]["begins_with"] == "later_run" and second["wall_clock"]["seconds"] <= elapsed
    assert second["memory"]["resident"]["parameters"] == jobs.PARAMETER_BYTES
