"""Evaluation and prediction: by themselves, inside a run, and after one."""

import pytest

from tests.xla.front_ends.checks import (
    EVAL_ROWS,
    NO_TRACE,
    SAMPLES,
    STEPS,
    TRAINERS,
    quietly,
    result_of,
    train,
    unchanged,
)
from tests.xla.harness import fresh

EVAL_WINDOW = {"profiling_warmup_steps_eval": 1, "profiling_steps_eval": 2}


def phases(run):
    return [(trace["phase"], trace["first_step"], trace["last_step"]) for trace in run.summary["traces"]]


@pytest.mark.parametrize("kind", ["loop", *TRAINERS])
def test_only_the_first_evaluation_is_traced(kind):
    run = quietly(train, kind, NO_TRACE | EVAL_WINDOW, evaluate=True)
    assert (phases(run), run.marked_steps()) == ([("eval", 2, 3)], [2, 3])
    assert run.summary["evaluation"]["samples"] == 3 * EVAL_ROWS  # without Lightning's sanity check


def calling(kind, profile, calls, **settings):
    from pathlib import Path

    from tests.xla.front_ends import jobs

    job = jobs.make(kind, profile, **settings)
    for call in calls:
        getattr(job, call)()
    return result_of(job, len(list(Path().rglob("attempt-*/rank-*"))))


@pytest.mark.parametrize(
    ("kind", "call"),
    [("loop", "evaluate"), ("lightning", "validate"), *((k, c) for k in TRAINERS for c in ("evaluate", "predict"))],
)
def test_an_evaluation_with_no_training(kind, call):
    run = quietly(calling, kind, EVAL_WINDOW, calls=[call], evaluate=True)
    evaluation = run.summary["evaluation"]
    assert (run.summary["steps"], evaluation["batches"], evaluation["samples"]) == (0, 3, EVAL_ROWS)
    assert evaluation["samples_per_second"] == pytest.approx(EVAL_ROWS / evaluation["seconds"])
    # On one device, Lightning puts no barrier between these batches, so their own times say nothing.
    assert (evaluation["first"] is None) == (kind == "lightning" and call != "predict")
    assert phases(run) == [("eval", 2, 3)]
    # The Trainer logs nothing of a prediction, so neither do we.
    assert len(run.curve("xla/eval_samples_per_second")) == ((kind, call) != ("huggingface", "predict"))


def validating_with_a_barrier():
    import torch_xla

    methods = {"on_validation_batch_end": lambda *details: torch_xla.sync()}
    return calling("lightning", NO_TRACE, ["validate"], evaluate=True, methods=methods)


def test_a_barrier_gives_lightnings_validation_a_first_and_a_warm_rate():
    evaluation = quietly(validating_with_a_barrier).summary["evaluation"]
    assert evaluation["first"]["compile_seconds"] > 0 and evaluation["warm"]["samples_per_second"] > 0


@pytest.mark.parametrize("kind", TRAINERS)
def test_evaluations_after_training_join_its_run_without_repeating_its_summary(kind):
    options = NO_TRACE | {"profiling_silence": ["host_sync"]}  # a prediction reads its outputs, which would be news
    outcome = fresh(calling, kind, options, calls=["train", "evaluate", "predict"])
    summary = outcome.value.summary
    assert (summary["status"], summary["steps"], summary["samples"]) == ("finished", STEPS, SAMPLES)
    assert (summary["evaluation"]["runs"], summary["evaluation"]["samples"]) == (2, 2 * EVAL_ROWS)
    assert (summary["pauses"]["evaluation"], outcome.value.extra, outcome.warnings) == (0, 1, [])
    assert outcome.output.count("xla-callbacks report") == 1


def evaluating_with_another_trainer():
    from tests.xla.front_ends import jobs
    from tests.xla.harness import read_summary

    job = jobs.make("lightning", NO_TRACE | {"profiling_dir": None}, logger=False)
    job.train()
    job.trainer = job.package.Trainer(**job.settings | {"default_root_dir": "elsewhere"})
    job.evaluate()
    return [read_summary(f"{folder}/_xla_profile") for folder in ("out", "elsewhere")]


def test_another_trainers_evaluation_goes_to_that_trainers_folder():
    trained, evaluated = quietly(evaluating_with_another_trainer)
    assert (trained["steps"], trained["evaluation"]) == (STEPS, None)
    assert (evaluated["steps"], evaluated["evaluation"]["samples"]) == (0, EVAL_ROWS)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("lightning", {"val_check_interval": 3}),  # in the middle of a step's batches
        ("huggingface", {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}),
    ],
)
def test_evaluations_inside_the_trace_window(kind, settings):
    window = {"profiling_warmup_steps": 4, "profiling_steps": 3}
    run = quietly(train, kind, window, evaluate=True, **settings)
    runs = {"lightning": 6, "huggingface": 13}[kind]
    assert (run.summary["samples"], run.summary["evaluation"]["samples"]) == (SAMPLES, runs * EVAL_ROWS)
    assert run.marked_steps() == [5, 6, 7]


def translating(kind, profile):
    import torch
    import transformers

    from tests.xla.front_ends import jobs

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    data = [{"input_ids": ids, "labels": ids[:3]} for ids in torch.randint(2, 16, (8, 5))]
    job = jobs.make(
        kind,
        profile,
        net=model,
        data=data,
        trainer_class=transformers.Seq2SeqTrainer,
        arguments_class=transformers.Seq2SeqTrainingArguments,
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        predict_with_generate=True,
    )
    job.train()
    predictions = job.trainer.predict(data, max_new_tokens=2).predictions
    job.trainer.state.log_history.append({"step": 0, "predictions": predictions.tolist()})
    return result_of(job)


def test_seq2seq_trainer_with_generation():
    summary = unchanged(translating, "huggingface", NO_TRACE).summary
    assert (summary["steps"], summary["samples"], summary["tokens"]) == (2, 8, 40)
    assert (summary["evaluation"]["batches"], summary["evaluation"]["samples"]) == (2, 8)
