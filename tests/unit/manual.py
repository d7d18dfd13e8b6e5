"""The pages of the manual, and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    heading: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.heading}"


def headings(text):
    return re.findall(r"^#+ (.+)$", _FENCED.sub("", text), re.MULTILINE)


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def shell_text():
    """Each line of the shell and YAML blocks, and each piece of code inside a sentence."""
    lines = [line for block in blocks("sh", "yaml") for line in block.text.splitlines()]
    return lines + [code.replace("\n", " ") for page in PAGES for code in re.findall(r"`([^`]+)`", prose(page))]


def blocks(*languages):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in _FENCED.finditer(text):
            if match[1] in languages:
                yield Block(page.name, headings(text[: match.start()])[-1], match[2])
