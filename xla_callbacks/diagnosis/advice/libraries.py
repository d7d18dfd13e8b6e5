"""The settings that stop a library from reading the device, or from changing the graph."""

from xla_callbacks.diagnosis.advice.catalogue import Advice

LIGHTNING_MAX_TIME = Advice(
    "lightning_max_time",
    'leave max_time out, and pass callbacks=[Timer(duration, interval="epoch")], which checks only when an epoch ends',
)
LIGHTNING_TRAIN_TIME_INTERVAL = Advice(
    "lightning_train_time_interval",
    "use every_n_train_steps in place of train_time_interval",
)
LIGHTNING_SYNC_DIST = Advice(
    "lightning_sync_dist",
    "log with sync_dist=False, which logs this rank's value; or with on_step=False, on_epoch=True, which reduces "
    "once per epoch",
)
LIGHTNING_LOGGING = Advice(
    "lightning_logging",
    "raise log_every_n_steps",
)
LIGHTNING_PROGRESS_BAR = Advice(
    "lightning_progress_bar",
    "use self.log(..., prog_bar=False): prog_bar=True reads the value in every step, while loggers read it only "
    "every log_every_n_steps",
)
TOKEN_COUNT = Advice(
    "token_count",
    "turn include_num_input_tokens_seen off; xla/tokens_per_second needs no read",
)
PACKED_SEQUENCES_CHECK = Advice(
    "packed_sequences_check",
    'put an attention_mask in the batch, and load the model with attn_implementation="eager"',
)
ATTENTION_MASK_CHECK = Advice(
    "attention_mask_check",
    'load the model with attn_implementation="eager", which skips the check',
)
ATTENTION_MASK_CHECK_4D = Advice(
    "attention_mask_check_4d",
    'give the model a 4-D attention_mask, which it does not check: in the collator, batch["attention_mask"] = '
    '(1.0 - batch["attention_mask"][:, None, None, :]) * -1e9. With transformers 4, attn_implementation="eager" '
    "does it too",
)
PADDING_CHECK = Advice(
    "padding_check",
    "put an attention_mask in the batch",
)
GENERATE = Advice(
    "generate",
    'generate less often during training, and use cache_implementation="static" to keep its shapes fixed',
)
TRL_TOKEN_METRICS = Advice(
    "trl_token_metrics",
    "TRL has no setting for it. If you use the default loss and can do without entropy and token accuracy, set "
    "SFTTrainer.compute_loss = transformers.Trainer.compute_loss",
)
TRL_TRAINER = Advice(
    "trl_trainer",
    "TRL has no setting for it: override that method, keep its metrics as tensors, and read them in log()",
)
TORCHMETRICS = Advice(
    "torchmetrics",
    'create the metric with validate_args=False (an aggregator such as MeanMetric: nan_strategy="disable"), call '
    "update() in the step, and compute() once per epoch",
)
GRAD_SCALER = Advice(
    "grad_scaler",
    "train in bf16, which needs no scaler, or use an optimizer from torch_xla.amp.syncfree",
)
GRAD_CLIPPING = Advice(
    "grad_clipping",
    "pass error_if_nonfinite=False",
)
DISTRIBUTION_VALIDATION = Advice(
    "distribution_validation",
    "pass validate_args=False, or call torch.distributions.Distribution.set_default_validate_args(False) once",
)
CAUSAL_MASK_CHECK = Advice(
    "causal_mask_check",
    "say whether the mask is causal: pass is_causal=True or False (tgt_is_causal for a decoder)",
)
OPTIMIZER = Advice(
    "optimizer",
    "use an optimizer that keeps its arithmetic on the device: torch's SGD, Adam or AdamW with a float learning "
    "rate, and capturable=True if its step count is on the device",
)
BACKWARD = Advice(
    "backward",
    "look in the hooks and custom backward methods that this line runs, and keep their values on the device",
)
PROGRESS_BAR = Advice(
    "progress_bar",
    "update its text only every few steps, in xm.add_step_closure",
)
LOGGER = Advice(
    "logger",
    "log only every few steps, in xm.add_step_closure",
)
TRAINER_LOGGING = Advice(
    "trainer_logging",
    "raise logging_steps",
)
TRAINER_OUTPUTS_GRAPHS = Advice(
    "trainer_outputs_graphs",
    "pass eval_accumulation_steps=1 to join them on the host, or eval_do_concat_batches=False to leave them apart"
    " (compute_metrics then gets lists)",
)
GENERATE_GRAPHS = Advice(
    "generate_graphs",
    'set cache_implementation="static" in the generation config, and pad prompts to one length',
)
TORCHMETRICS_GRAPHS = Advice(
    "torchmetrics_graphs",
    "use a metric with a state of fixed size (pass thresholds= to curve metrics), or compute_on_cpu=True",
)
