"""Fine-tunes MiniLM to tell which module of Python's standard library a docstring comes from.

Without flags it is written as such scripts usually are. Each flag applies one piece of advice; story.py sets them.
"""

import argparse
import importlib
import inspect
import random

import on_cpu  # noqa: F401

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    masking_utils,
    set_seed,
)

from xla_callbacks.integrations.huggingface import XLAProfiler

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["argparse", "asyncio", "decimal", "inspect", "logging", "os", "tarfile", "unittest"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/text")
parser.add_argument("--steps", type=int, default=32)
parser.add_argument("--pad_to_multiple_of", type=int)
parser.add_argument("--group_by_length", type=int, metavar="MULTIPLE")
parser.add_argument("--xla_repair", action="store_true")
parser.add_argument("--no_mask_check", action="store_true")
parser.add_argument("--read_when_logging", action="store_true")
parser.add_argument("--num_workers", type=int, default=0)
args = parser.parse_args()


class Docstrings(torch.utils.data.Dataset):
    def __init__(self) -> None:
        rows = set()
        for label, name in enumerate(MODULES):
            members = list(vars(importlib.import_module(name)).values())
            members += [method for each in members if inspect.isclass(each) for method in vars(each).values()]
            rows |= {(each.__doc__, label) for each in members if callable(each) and isinstance(each.__doc__, str)}
        self.rows = random.Random(0).sample(sorted(rows), min(len(rows), 8 * args.steps))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict:
        text, label = self.rows[index]
        summary = " ".join(text.strip().split("\n\n")[0].split())
        return {**tokenizer(summary, truncation=True, max_length=64), "label": label}


class AccuracyTrainer(Trainer):
    """Logs the training accuracy beside the loss."""

    correct, seen = 0, 0

    def compute_loss(self, model, inputs, return_outputs=False, **details):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **details)
        correct = (outputs.logits.argmax(-1) == inputs["labels"]).sum()
        if args.read_when_logging:
            self.correct = self.correct + correct
        else:
            self.correct += correct.item()
        self.seen += len(inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *details):
        if self.seen:
            logs["accuracy"] = float(self.correct) / self.seen
            self.correct, self.seen = self.correct * 0, 0
        super().log(logs, *details)


if args.no_mask_check:
    masking_utils._ignore_bidirectional_mask_sdpa = lambda *args, **kwargs: False

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
collate = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=args.group_by_length or args.pad_to_multiple_of)
training_args = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=8,
    learning_rate=2e-4,
    optim="adamw_torch",  # the default is fused, which XLA is not
    dataloader_num_workers=args.num_workers,
    train_sampling_strategy="group_by_length" if args.group_by_length else "random",
    logging_steps=16,
    save_strategy="no",
    report_to="none",
)
trainer = AccuracyTrainer(
    AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(MODULES)),
    training_args,
    collate,
    train_dataset=Docstrings(),
    callbacks=[XLAProfiler(profiling_dir=args.out, throughput_window_steps=4, xla_repair=args.xla_repair)],
)
trainer.train()
