"""mypy knows the fields of every document."""

import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import msgspec

from xla_callbacks import schema


def test_mypy_rejects_a_misspelt_field_of_any_document(tmp_path):
    modules = [import_module(each.name) for each in pkgutil.iter_modules(schema.__path__, f"{schema.__name__}.")]
    classes = {each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)}
    documents = [each for each in classes if issubclass(each, msgspec.Struct) and each.__struct_fields__]
    lines = [f"import {module.__name__}" for module in modules]
    for number, each in enumerate(documents):
        field = each.__struct_fields__[0]
        lines += [f"d{number}: {each.__module__}.{each.__name__}", f"d{number}.{field}", f"d{number}.{field}z"]

    # Only the schema is followed, which keeps this quick.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-xla_callbacks.session.*,xla_callbacks.base.*,xla_callbacks.report.*]\nfollow_imports = skip"
    )
    command = ["-m", "mypy", "--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path, "-c", "\n".join(lines)]
    output = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    ).stdout

    assert len(documents) > 30
    assert output.count('z"; maybe') + output.count('z"  [attr-defined]') == output.count("error:") == len(documents)
