"""The trainers on the host, where a run takes milliseconds: what is repaired, what is refused, and that both agree."""

import logging.handlers

import pytest

from tests.xla.harness import fresh


def all_jobs(names):
    """For each, the logged figures bare and repaired, the summary and our warnings. One process saves many imports."""
    from tests.xla.repair import jobs
    from xla_callbacks.integrations import huggingface, lightning

    jobs.hide_xla()
    results, heard = {}, logging.handlers.BufferingHandler(1000)
    logging.getLogger("xla_callbacks").addHandler(heard)
    for name in names:
        front_end = lightning if name.startswith("lightning") else huggingface
        profiler = front_end.XLAProfiler(xla_repair=True, profiling_steps=0, profiling_dir=name)
        bare, repaired = job(name, []), job(name, [profiler])
        results[name] = bare, repaired, profiler.summary(), [record.getMessage() for record in heard.buffer]
        heard.flush()
    return results


def job(name, callbacks):
    import torch
    import transformers

    from tests.xla.repair import jobs

    def trained(kind, resume=None, **settings):
        trainer = jobs.huggingface(kind, callbacks, count=14, use_cpu=True, **settings)
        trainer.train(resume)
        predicted = trainer.predict(trainer.eval_dataset).metrics
        return jobs.logged_by(trainer) | {
            key: value for key, value in predicted.items() if key.endswith(("loss", "size"))
        }

    def fitted(**settings):
        return jobs.lightning(callbacks, accelerator="cpu", count=14, **settings)

    class Counting(transformers.Trainer):
        seen = 0

        def compute_loss(self, model, inputs, return_outputs=False, **details):
            self.seen += len(inputs["labels"])
            return super().compute_loss(model, inputs, return_outputs, **details)

    class ByWidth(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **details):
            outputs = model(**inputs)
            loss = outputs.loss * inputs["attention_mask"].float().mean()
            return (loss, outputs) if return_outputs else loss

    def resumed():
        jobs.huggingface("causal", count=14, use_cpu=True, save_strategy="steps", save_steps=1, max_steps=1).train()
        return trained("causal", "out/checkpoint-1")

    def without_mask(rows):
        batch = transformers.DataCollatorWithPadding(jobs.tokenizer())(rows)
        del batch["attention_mask"]
        return batch

    floats = jobs.rows(14, "float"), jobs.rows(7, "float", seed=1)
    return {
        "accumulation": lambda: trained("causal", gradient_accumulation_steps=2, dataloader_num_workers=1),
        "t5": lambda: trained("t5", label_smoothing_factor=0.1),
        "generate": lambda: trained("t5", predict_with_generate=True, generation_max_length=3),
        "resumed": resumed,
        "last token": lambda: trained(
            "classification", model=jobs.model_of("gpt2", "SequenceClassification", pad_token_id=7)
        ),
        "left": lambda: trained("classification", model=jobs.model_of("gpt2", "SequenceClassification"), side="left"),
        "no mask": lambda: trained("classification", collator=without_mask),
        "float labels": lambda: trained(
            "classification", model=jobs.model_of("bert", "SequenceClassification", num_labels=1), data=floats
        ),
        "counting": lambda: trained("classification", trainer_class=Counting),
        "by width": lambda: trained("classification", trainer_class=ByWidth),
        "unlisted": lambda: trained("tokens", model=jobs.model_of("mpnet", "TokenClassification", pad_token_id=1)),
        "convolution": lambda: trained("tokens", model=jobs.model_of("convbert", "TokenClassification")),
        "lightning": lambda: fitted(accumulate_grad_batches=2, with_metric=True),
        "lightning tuples": lambda: fitted(collate_fn=lambda rows: tuple(jobs.collate(rows).values())),
        "lightning epoch mean": lambda: fitted(on_epoch=True),
        "lightning batch norm": lambda: fitted(net=jobs.Pooled(norm=torch.nn.BatchNorm1d), limit_val_batches=2),
        "lightning ignores mask": lambda: fitted(net=jobs.Pooled(uses_mask=False)),
    }[name]()


CASES = [
    ("accumulation", True, 1, None),
    ("t5", True, 1, None),
    ("generate", True, 1, None),
    ("resumed", True, 1, None),
    ("last token", True, 1, None),
    ("left", False, 0, "position_ids"),
    ("no mask", False, 0, "attention_mask"),
    ("float labels", True, 0, "labels"),
    ("counting", True, 0, "changed Counting.seen"),
    ("by width", False, 0, "padding input_ids changed the loss"),
    ("unlisted", True, 1, None),
    ("convolution", False, 0, "padding input_ids changed the loss"),
    ("lightning", True, 1, None),
    ("lightning tuples", True, 1, None),
    ("lightning epoch mean", True, 0, "the weight of loss"),
    ("lightning batch norm", True, 0, "adding rows"),
    ("lightning ignores mask", False, 0, "padding input_ids changed"),
]


@pytest.fixture(scope="module")
def results():
    return fresh(all_jobs, [name for name, *_ in CASES]).value


@pytest.mark.parametrize(("name", "is_padded", "added_rows", "said"), CASES)
def test_what_is_logged_stays_the_same(results, name, is_padded, added_rows, said):
    bare, repaired, summary, warnings = results[name]
    assert repaired == pytest.approx(bare, abs=1e-4, rel=1e-5)
    training, evaluation = summary["repairs"]["phases"]
    assert [bool(said) and said in warning for warning in warnings] == ([True] if said else []), warnings
    assert (training["padded_batches"] > 0, training["added_rows"]) == (is_padded, added_rows)
    assert (evaluation["padded_batches"] > 0, evaluation["added_rows"]) == (is_padded, 0)
    assert summary["samples"] == (11 if name == "resumed" else 14)
