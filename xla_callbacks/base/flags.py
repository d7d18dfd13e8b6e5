"""The options as flags: on a script's own argparse parser, or picked out of a command line by the launcher."""

import argparse
import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xla_callbacks.base import values
from xla_callbacks.base.errors import OptionError, did_you_mean
from xla_callbacks.base.options import FLAG_FIELDS, read_value

SWITCH = "xla_profile"
SWITCH_HELP = "measure this run, and record a trace of a few of its steps"
REPAIR = "xla_repair"  # the one option whose flag needs no value; it implies the switch
HOW_TO_PASS_ON = "put -- in front of the command: xla-callbacks run [PROFILING FLAGS] -- COMMAND"
NAMES = (SWITCH, *FLAG_FIELDS)
# Set while the launcher profiles. It names a file with what to say at exit, which the first run deletes.
NOTICE_VARIABLE = "_XLA_CALLBACKS_NOTICE"

# Also the long dashes that word processors make of "--", so that they can be called a mistake.
_FLAG = re.compile(r"(?P<dashes>[-\u2013\u2014]+)(?P<name>\w[\w-]*)(?:=(?P<value>.*))?", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --xla_profile and a flag for each option. `options_from` reads them back."""
    group = parser.add_argument_group("xla-callbacks")
    group.add_argument(
        *_spellings(SWITCH),
        type=argument_type(read_switch),
        nargs="?",
        const=True,
        default=False,
        metavar="BOOL",
        help=SWITCH_HELP,
    )
    for name in FLAG_FIELDS:
        read = argument_type(functools.partial(read_value, name))
        alone: dict[str, Any] = {"nargs": "?", "const": True} if name == REPAIR else {}
        group.add_argument(*_spellings(name), type=read, metavar=metavar(name), help=help_text(name), **alone)


def options_from(args: object) -> dict[str, Any] | None:
    """Keywords for any of the profilers, or None without --xla_profile or --xla_repair. They may be empty.

    The launcher takes --xla_profile off the command line, so running under it counts as having given that flag.
    """
    if not (getattr(args, SWITCH) or getattr(args, REPAIR) or launched()):
        return None
    return {name: value for name in FLAG_FIELDS if (value := getattr(args, name)) is not None}


def read_switch(value: Any, *, given_as: str = SWITCH) -> bool:
    try:
        return values.truth(value)
    except ValueError as wanted:
        nearest = did_you_mean(str(value).lower(), ("true", "false"))
        raise OptionError(f"{given_as} must be {wanted}, not {value!r}{nearest}") from None


def help_text(name: str) -> str:
    """An option's help with its real default. A parser's own default is None, which stands for 'not given'."""
    option = FLAG_FIELDS[name]
    text = f"{option.metadata['help']} (default: {option.metadata['unset'] or option.default})"
    # The placeholder prints nothing, and keeps ArgumentDefaultsHelpFormatter from adding "(default: None)".
    return text.replace("%", "%%") + "%(default).0s"


def metavar(name: str) -> str:
    special = {
        "profiling_dir": "FOLDER",
        "profiling_ranks": "RANKS",
        "profiling_runtime": "RUNTIME",
        "profiling_silence": "LIST",
        REPAIR: "BOOL",
    }
    return special.get(name, "N")


def launched() -> bool:
    """Whether this process is being profiled by `xla-callbacks run`."""
    return bool(os.environ.get(NOTICE_VARIABLE))


def note_trainer_seen() -> None:
    """Tell the launcher, if there is one, that a run has started."""
    if launched():
        with contextlib.suppress(OSError):
            os.unlink(os.environ[NOTICE_VARIABLE])


class CommandLine(NamedTuple):
    """What was typed after `xla-callbacks run`, split into the command and our flags."""

    command: list[str]
    flags: dict[str, str]  # option names, and their values as typed and already checked
    profile: bool


def split(
    words: Sequence[str],
    *,
    claimed: Callable[[str], bool] = lambda name: False,
    on_taken: Callable[[str], None] = lambda name: None,
) -> CommandLine:
    """Take our flags out of `words`, wherever they stand. A "--" in front of the command ends the search.

    A flag that looks like a misspelling of ours is an error, unless the command has `claimed` that name.
    `on_taken` hears the name of each flag that is taken from among the command's own arguments.
    """
    command: list[str] = []
    flags: dict[str, str] = {}
    profile = True
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--" and not command:
            return CommandLine(rest, flags, profile)
        flag = _FLAG.fullmatch(word)
        name = flag["name"].replace("-", "_") if flag and flag["dashes"] == "--" else None
        if command and name in NAMES:
            on_taken(name)
        if flag and name == SWITCH:
            profile = _take_switch(flag, rest)
        elif flag and name == REPAIR:
            flags[name] = str(_take_switch(flag, rest))
        elif flag and name in FLAG_FIELDS:
            flags[name] = _take_value(flag, name, rest)
        else:
            if flag:
                _refuse_if_misspelt(flag, before_command=not command, claimed=claimed)
            command.append(word)
    return CommandLine(command, flags, profile)


def misspelling_of(name: str) -> str | None:
    """The option that `name` is a slip of the hand or the memory away from.

    Likeness alone would not do: `profile_steps` and `profiling_stats` are close to `profiling_steps`, but are made
    of other words, and scripts do have such flags.
    """
    name = name.lower().replace("-", "_")
    near = [ours for ours in NAMES if _is_slip(name.split("_"), ours.split("_"))]
    return min(near, key=lambda ours: _edits(sorted(name), sorted(ours)), default=None)


def _is_slip(words: list[str], ours: list[str]) -> bool:
    one_key_off = _edits("".join(words), "".join(ours)) <= 1
    reordered = sorted(words) == sorted(ours)
    # The same words, or the first two or more of them, each nearly right.
    word_by_word = 2 <= len(words) <= len(ours) and all(
        _edits(word, right) <= (2 if len(right) > 7 else 1) for word, right in zip(words, ours, strict=False)
    )
    return one_key_off or reordered or word_by_word


def _edits(a: Sequence[str], b: Sequence[str]) -> int:
    """How many letters must be added, dropped, replaced or swapped with a neighbour to turn `a` into `b`."""
    rows = [list(range(len(b) + 1))]
    for i in range(len(a)):
        row = [i + 1]
        for j in range(len(b)):
            best = min(rows[i][j + 1] + 1, row[j] + 1, rows[i][j] + (a[i] != b[j]))
            swapped = i and j and a[i] == b[j - 1] and a[i - 1] == b[j]
            row.append(min(best, rows[i - 1][j - 1] + 1) if swapped else best)
        rows.append(row)
    return rows[-1][-1]


def _refuse_if_misspelt(flag: re.Match[str], *, before_command: bool, claimed: Callable[[str], bool]) -> None:
    typed = flag["dashes"] + flag["name"]
    meant = misspelling_of(flag["name"])
    if before_command:  # where it cannot be the script's
        nearest = f"; did you mean --{meant}?" if meant else did_you_mean(typed, (f"--{name}" for name in NAMES))
        raise OptionError(f"unknown flag {typed}{nearest}")
    if meant and not claimed(flag["name"]):
        raise OptionError(f"unknown flag {typed}; did you mean --{meant}? If it is the script's own, {HOW_TO_PASS_ON}")


def _take_switch(flag: re.Match[str], rest: list[str]) -> bool:
    value = flag["value"]
    if value is None:
        value = rest.pop(0) if rest and _meant_as_truth(rest[0]) else True
    return read_switch(value, given_as=f"--{flag['name']}")


def _meant_as_truth(word: str) -> bool:
    """Whether the word after a switch is its value. Any other is the command, or an argument of it."""
    try:
        values.truth(word)
    except ValueError:
        return word.isalpha() and any(_edits(word.lower(), truth) <= 1 for truth in ("true", "false"))
    return True


def _take_value(flag: re.Match[str], name: str, rest: list[str]) -> str:
    value = flag["value"]
    if value is None:
        if not rest or rest[0].startswith("--"):
            raise OptionError(f"--{flag['name']} needs a value: {FLAG_FIELDS[name].metadata['help']}")
        value = rest.pop(0)
    read_value(name, value, given_as=f"--{flag['name']}")
    return value


def _spellings(name: str) -> tuple[str, str]:
    return f"--{name}", f"--{name.replace('_', '-')}"


def argument_type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """A reader as an argparse type. argparse replaces the message of any other error with its own 'invalid value'."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        except ValueError as wanted:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}") from None

    return convert
