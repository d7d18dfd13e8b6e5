import torch
import torch.nn.functional as F
import transformers

from tests.slow.advice.cases import record
from xla_callbacks.integrations.huggingface import XLAProfiler


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 2)

    def forward(self, input_ids, attention_mask, labels):
        scores = (self.embedding(input_ids) * attention_mask[..., None]).sum(1) / 8
        loss = F.cross_entropy(scores, labels)
        pass  # <forward>
        return {"loss": loss, "logits": scores}


def tokenizer():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, "w2"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def row(length, padding=0):
    ids = torch.randint(3, 50, (length,)).tolist()
    return {"input_ids": ids + [0] * padding, "attention_mask": [1] * length + [0] * padding, "labels": ids[0] % 2}


def mean_prediction(outputs):
    return {"metric": float(outputs.predictions.mean())}  # <metric>


torch.manual_seed(0)
STEPS = 12  # <steps>
rows = [row(6, padding=2) for _ in range(2 * STEPS)]  # <data>
held_out = rows[:3]  # <held_out>
model = Model()  # <model>
collator = transformers.default_data_collator  # <collator>
Trainer, Arguments = transformers.Trainer, transformers.TrainingArguments  # <classes>
options, parts, callbacks, others = {}, {"compute_metrics": mean_prediction}, [], {}
pass  # <setup>


class InOrder(Trainer):
    def _get_train_sampler(self, *dataset):
        return torch.utils.data.SequentialSampler(self.train_dataset)


usual = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
usual |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
usual |= {"eval_strategy": "epoch", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
trainer = InOrder(
    model=model,
    args=Arguments("out", **usual | options),
    data_collator=collator,
    train_dataset=rows,
    eval_dataset=held_out,
    callbacks=[XLAProfiler(profiling_dir="run", profiling_steps=0), *callbacks],
    **parts,
)
losses = [trainer.train().training_loss]
evaluation = [entry for entry in trainer.state.log_history if "eval_loss" in entry][-1]  # <evaluation>
pass  # <end>
metrics = [evaluation[key] for key in ("eval_loss", "eval_metric") if key in evaluation]
record(losses, metrics, device=trainer.args.device.type, **others)
