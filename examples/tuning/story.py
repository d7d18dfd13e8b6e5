"""Profile, do what the first finding says, and profile again, until no warning is left.

python examples/tuning/story.py [text] [images] [repair]

`repair` sets the first change of the text story, made by hand, against --xla_repair alone.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SCRIPTS = {"text": "finetune_text.py", "images": "train_images.py"}
# Words in a finding's fix, and the flag with which the scripts do as they say.
ADVICE = {
    r"pad_to_multiple_of=(\d+)": r"--pad_to_multiple_of=\1",
    r"a 4-D attention_mask": "--mask_4d",
    r"read it only on logging steps": "--read_when_logging",
    r"num_workers from \d+ to (\d+)": r"--num_workers=\1",
    r"preprocess the data once": "--preprocess_once",
    r"prog_bar=False": "--no_prog_bar",
}


def flag_for(fix: str) -> str:
    for words, flag in ADVICE.items():
        if match := re.search(words, fix):
            return match.expand(flag)
    sys.exit(f"The script has no flag for this advice: {fix}")


def tell(story: str) -> None:
    flags: list[str] = []
    folders: list[str] = []
    while True:
        folders.append(f"runs/tuning/{story}-{len(folders) + 1}")
        print(f"\n=== {story}, run {len(folders)}: {' '.join(flags) or 'as first written'}", flush=True)
        python(HERE / SCRIPTS[story], "--out", folders[-1], *flags)
        if len(folders) > 1:
            python("-m", "xla_callbacks", "compare", *folders[-2:])
        findings = json.loads(Path(folders[-1], "summary.json").read_text())["findings"]
        if not findings or findings[0]["severity"] == "info":
            print(f"\n=== {story}: no warning is left.")
            return
        first = findings[0]
        alike = [each for each in findings if each["kind"] == first["kind"] and each["severity"] != "info"]
        for finding in alike if "Fix the other" in first["fix"] else [first]:
            if (flag := flag_for(finding["fix"])) in flags:
                sys.exit(f"{flag} did not clear the finding.")
            flags.append(flag)


def set_against_the_flag() -> None:
    settings = {"runs/tuning/repair-by-hand": "--pad_to_multiple_of=16", "runs/tuning/repair-by-flag": "--xla_repair"}
    for folder, flag in settings.items():
        print(f"\n=== repair: {flag}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)  # the flag would gain from an earlier run's cache and lengths
        python(HERE / SCRIPTS["text"], "--out", folder, flag)
    python("-m", "xla_callbacks", "compare", *settings)


def python(*arguments: object) -> None:
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))  # for on_cpu
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    stories = [*SCRIPTS, "repair"]
    if unknown := set(sys.argv[1:]).difference(stories):
        sys.exit(f"No such story: {', '.join(unknown)}. There are: {', '.join(stories)}.")
    for name in sys.argv[1:] or stories:
        if name in SCRIPTS:
            tell(name)
        else:
            set_against_the_flag()
