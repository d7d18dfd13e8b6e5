"""One tiny text model in every front end, with a stopwatch on each phase that sleeps."""

import time
from collections import Counter

WIDTH, BATCH, VOCABULARY, HIDDEN = 64, 4, 32, 8
PARAMETER_BYTES = 4 * (VOCABULARY * HIDDEN + HIDDEN * 2 + 2)
QUIET = {"profiling_dir": "run", "profiling_steps": 0}


class Stopwatch(Counter):
    def sleep(self, phase, seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        self[phase] += time.perf_counter() - began


def rows(count, longest=16):
    import torch

    lengths = [1 + (7 * index) % longest for index in range(count)]
    masks = [(torch.arange(WIDTH) < length).long() for length in lengths]
    return [{"input_ids": mask * 3, "attention_mask": mask, "labels": torch.tensor(0)} for mask in masks]


def padding_of(data):
    return 1 - sum(int(row["attention_mask"].sum()) for row in data) / (WIDTH * len(data))


def model_with(on_forward=lambda is_training: None):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(VOCABULARY, HIDDEN), torch.nn.Linear(HIDDEN, 2)
            self.register_buffer("scale", torch.ones(3))

        def forward(self, input_ids, attention_mask, labels):
            on_forward(self.training)
            logits = self.head((self.embed(input_ids) * attention_mask[..., None]).sum(1))
            return {"loss": torch.nn.functional.cross_entropy(logits, labels)}

    torch.manual_seed(0)
    return Model()


def loop(model, data, *, collate=None, every=None, save=None, device_loader=False, profile=True):
    """Each job evaluates and saves `every` so many steps."""
    import contextlib

    import torch
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    from xla_callbacks import Profiler

    model.to("xla")
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(data, BATCH, collate_fn=collate)
    loader = MpDeviceLoader(loader, torch_xla.device()) if device_loader else loader
    with Profiler(**QUIET) if profile else contextlib.nullcontext() as profiler:
        for step, batch in enumerate(profiler.steps(loader) if profile else loader, start=1):
            optimizer.zero_grad()
            model(**{name: value.to("xla") for name, value in batch.items()})["loss"].backward()
            optimizer.step()
            if not device_loader:
                torch_xla.sync()
            if every and step % every == 0:
                model.eval()
                for held_out in profiler.evaluation(torch.utils.data.DataLoader(data[:BATCH], BATCH)):
                    model(**{name: value.to("xla") for name, value in held_out.items()})["loss"].item()
                model.train()
                with profiler.paused():
                    save()


def lightning(model, data, *, collate=None, every=None, save=None, profile=True, callbacks=(), **options):
    import lightning.pytorch as pl
    import torch
    from torch_xla._internal import tpu

    from xla_callbacks.integrations.lightning import XLAProfiler

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.model(**batch)["loss"].item()

        def on_save_checkpoint(self, checkpoint):
            save()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    tpu.num_available_devices = lambda: 1
    callbacks = [*callbacks, *([XLAProfiler(**QUIET)] if profile else [])]
    callbacks += [pl.callbacks.ModelCheckpoint(every_n_train_steps=every)] if every else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": 1, "enable_checkpointing": bool(every), "val_check_interval": every} | quiet | options
    trainer = pl.Trainer(accelerator="tpu", devices=1, callbacks=callbacks, **options)
    held_out = torch.utils.data.DataLoader(data[:BATCH], BATCH) if every else None
    trainer.fit(Module(), torch.utils.data.DataLoader(data, BATCH, collate_fn=collate), held_out)


def huggingface(model, data, *, collate=None, every=None, save=None, profile=True, callbacks=(), **options):
    import transformers

    from xla_callbacks.integrations.huggingface import XLAProfiler

    class Trainer(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            save()

        def get_eval_dataloader(self, dataset=None):
            import torch

            return self.accelerator.prepare(torch.utils.data.DataLoader(data[:BATCH], BATCH))

    strategy = "steps" if every else "no"
    usual = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": every, "save_steps": every or 500}
    usual |= {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "optim": "adamw_torch", "report_to": []}
    usual |= {"disable_tqdm": True, "logging_strategy": "no", "dataloader_pin_memory": False}
    callbacks = [*callbacks, *([XLAProfiler(**QUIET)] if profile else [])]
    arguments = transformers.TrainingArguments("out", **usual | options)
    Trainer(model, arguments, collate, data, data[:BATCH], callbacks=callbacks).train()


def accelerate(model, data, *, profile=True):
    import contextlib

    import torch
    from accelerate import Accelerator

    from xla_callbacks.integrations.accelerate import XLAProfiler

    accelerator = Accelerator()
    model, loader = accelerator.prepare(model, torch.utils.data.DataLoader(data, BATCH))
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters()))
    with XLAProfiler(accelerator, **QUIET) if profile else contextlib.nullcontext() as profiler:
        for batch in profiler.steps(loader) if profile else loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
