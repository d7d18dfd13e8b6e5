import argparse
import importlib
import re
import shlex

import pytest

from tests import reference
from tests.unit.manual import PAGES, ROOT, blocks, headings
from xla_callbacks.base import flags
from xla_callbacks.schema.names import Kind

COMMANDS = [
    line
    for block in blocks("", "sh", "yaml")
    for line in re.findall(r"^ *xla-callbacks ([a-z][^\[\n]*)$", block.text, re.MULTILINE)
]


def test_the_reference_is_what_the_code_gives():
    assert reference.PAGE.read_text() == reference.page(), "run make docs"


def test_every_kind_of_finding_is_explained():
    text = (ROOT / "docs" / "findings.md").read_text()
    explained = {*re.findall(r"\w+", " ".join(headings(text))), *re.findall(r"^\| `(\w+)`", text, re.MULTILINE)}
    assert explained >= set(Kind)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_is_understood(line):
    name, *arguments = shlex.split(line, comments=True)
    if name == "run":
        assert flags.split(arguments).command
    else:
        importlib.import_module(f"xla_callbacks.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
        assert parser.parse_known_intermixed_args(arguments)[1] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings(target.read_text())]
            assert anchor in anchors, f"{page.name}: {link}"
