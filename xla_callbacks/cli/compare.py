"""`xla-callbacks compare BEFORE AFTER`: did the change help, and by as much as was predicted?"""

import argparse
import sys

from xla_callbacks.base import urls
from xla_callbacks.report import lines, loading
from xla_callbacks.report.screen import Screen, write
from xla_callbacks.report.views.comparison import comparison_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a run folder, or whatever else report takes")
    parser.add_argument("after", metavar="AFTER", help="the same, after the change or on more devices")


def run(args: argparse.Namespace) -> int:
    before, after = (loading.load_as_run([path]) for path in (args.before, args.after))
    names = urls.redacted(args.before), urls.redacted(args.after)
    write(lines.report(comparison_report((before, after), names), Screen.of(sys.stdout)), sys.stdout)
    return 0
