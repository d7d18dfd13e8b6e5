"""Fine-tunes a tiny BERT on batches of changing length, with static shapes as on a TPU. It writes its losses."""

import json
import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def collate(rows):
    ids = 1 + (torch.arange(8 + rows[0] % 50)[None] + torch.tensor(rows)[:, None]) % 90
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.tensor(rows) % 2}


torch.manual_seed(0)
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
config = BertConfig(
    vocab_size=100, hidden_dropout_prob=0, attention_probs_dropout_prob=0, max_position_embeddings=64, **sizes
)
model = BertForSequenceClassification(config)
model.compile(backend="eager", dynamic=False)
quiet = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False, "use_cpu": True}
arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, logging_steps=5, **quiet)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=list(range(120)))
trainer.train()
Path(sys.argv[1]).write_text(json.dumps([each["loss"] for each in trainer.state.log_history if "loss" in each]))
