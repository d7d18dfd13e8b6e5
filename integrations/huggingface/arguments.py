"""The options as a dataclass for `HfArgumentParser`."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any, get_args

from xla_callbacks.base import flags
from xla_callbacks.base.options import FLAG_FIELDS, read_value, resolve


def _field(name: str) -> tuple[str, Any, Any]:
    """HfArgumentParser wants one type for each flag, so lists and paths are text. None stands for 'not given'."""
    declared = FLAG_FIELDS[name].type
    if declared is bool:
        return name, bool | None, field(default=None, metadata={"help": flags.help_text(name)})
    parsed = next((number for number in (int, float) if number in (declared, *get_args(declared))), str)
    metadata = {"help": flags.help_text(name), "metavar": flags.metavar(name)}
    return name, parsed | None, field(default=None, metadata=metadata)


_Flags: Any = make_dataclass(
    "_Flags",
    [(flags.SWITCH, bool, field(default=False, metadata={"help": flags.SWITCH_HELP})), *map(_field, FLAG_FIELDS)],
)


@dataclass
class XLAProfileArguments(_Flags):
    """`xla_profile` and every option that has a flag, from a command line or a JSON or YAML file.

    parser = HfArgumentParser((TrainingArguments, XLAProfileArguments))
    training_args, profile_args = parser.parse_args_into_dataclasses()
    trainer = Trainer(model, training_args, callbacks=profile_args.callbacks())
    """

    _argument_group_name = "xla-callbacks"

    def __post_init__(self) -> None:
        # Values from files arrive unchecked, and the text "false" would count as true.
        switch = getattr(self, flags.SWITCH)
        setattr(self, flags.SWITCH, switch is not None and flags.read_switch(switch))
        for name in FLAG_FIELDS:
            if (value := getattr(self, name)) is not None:
                setattr(self, name, read_value(name, value))
        if (given := flags.options_from(self)) is not None:
            resolve(given)  # options that contradict each other fail now, not after the model has loaded

    def callbacks(self, **keywords: Any) -> list[Any]:
        """For `Trainer(callbacks=...)`: an `XLAProfiler`, or nothing if no flag asks for one. Flags beat `keywords`."""
        given = flags.options_from(self)
        if given is None:
            return []
        from xla_callbacks.integrations.huggingface.callback import XLAProfiler

        return [XLAProfiler(**(keywords | given))]
