"""The example notebook in a real kernel, and then what people do next in one."""

import html
import os
import re
from unittest import mock

import nbclient
import nbformat
import pytest

from tests.unit.manual import ROOT

EXAMPLE = ROOT / "examples" / "notebook.ipynb"
READ = "losses.append(loss.item())"
LOOP = f"""\
model, optimizer = new_model()
with Profiler(profiling_dir="runs/again") as profiler:
    for features, labels in profiler.steps(batches([8] * 16)):
        loss = model(features.to(device)).mean()
        {READ}
        loss.backward()
        optimizer.step()
        torch_xla.sync()
print([(site.file, site.line) for finding in load_run("runs/again").findings for site in finding.sites])"""
TRAINERS = """\
import lightning, transformers
from IPython.display import display
from xla_callbacks.integrations import huggingface, lightning as for_lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x):
        if next(calls) % 4 == 3:
            display(callback)
        return {"loss": self.layer(x).mean()}
    def training_step(self, batch):
        return self(**batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

rows, calls = [{"x": torch.ones(4)}] * 4, iter(range(8))"""
LIGHTNING = """\
display(callback := for_lightning.XLAProfiler())
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], enable_progress_bar=False)
trainer.fit(Module(), torch.utils.data.DataLoader(rows))
display(callback)"""
HUGGINGFACE = """\
display(callback := huggingface.XLAProfiler())
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, num_train_epochs=1, optim="sgd", save_strategy="no", report_to="none",
    disable_tqdm=True,
)
transformers.Trainer(Module(), arguments, train_dataset=rows, callbacks=[callback]).train()
display(callback)"""
FIRST = sum(cell.cell_type == "code" for cell in nbformat.read(EXAMPLE, as_version=4).cells) + 1
MORE = {
    "once": LOOP,
    "twice": LOOP,
    "silenced": "quiet = True\n" + LOOP.replace('again") as', f'again", profiling_silence=["cell {FIRST}:5"]) as'),
    "timed": f"%%time\n{LOOP}",
    "trainers": TRAINERS,
    "lightning": LIGHTNING,
    "huggingface": HUGGINGFACE,
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """By execution count, and ours by name too."""
    notebook, folder = nbformat.read(EXAMPLE, as_version=4), tmp_path_factory.mktemp("notebook")
    notebook.cells += [nbformat.v4.new_code_cell(code, id=name) for name, code in MORE.items()]
    with mock.patch.dict(os.environ, IPYTHONDIR=str(folder), JUPYTER_RUNTIME_DIR=str(folder)):
        nbclient.execute(notebook, cwd=folder, timeout=600)
    return {key: cell for cell in notebook.cells if cell.cell_type == "code" for key in (cell.id, cell.execution_count)}


def printed(cell, stream="stdout"):
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(each.text for each in cell.outputs if each.get("name") == stream))


def shown(cell, kind="text/plain"):
    return [html.unescape(output.data[kind]) for output in cell.outputs if kind in output.get("data", {})]


def test_the_example_is_saved_without_outputs():
    notebook = nbformat.read(EXAMPLE, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_slow_loop_is_warned_of_in_its_cell(cells):
    text, line = printed(cells[2]), 1 + [each.strip() for each in cells[2].source.splitlines()].index(READ)
    warnings, closing = text.split("xla-callbacks · ")
    assert all(re.search(rf"cell 2:{line} +{re.escape(READ)}", part) for part in (warnings, closing))
    assert "recompilation" in closing
    assert "xla_callbacks.load_run(" in text and "xla-callbacks" not in printed(cells[2], "stderr")
    assert [row for row in text.splitlines() if len(row) > 100 and "/runs/slow" not in row] == []


def test_the_reports_and_the_tables(cells):
    (slow,), (fixed,) = shown(cells[3], "text/html"), shown(cells[7], "text/html")
    assert "The run keeps compiling new graphs" in slow and "cell 2:" in slow and READ in slow
    assert "Rate over time" in fixed and "host_sync" not in fixed and "recompilation" not in fixed
    assert re.search(r"warning +host_sync +[\d.]+ +cell 2:\d+", shown(cells[5])[0])
    assert "samples_per_second" in shown(cells[6])[0]


def test_no_output_names_a_kernels_file_or_a_fault_of_ours(cells):
    for key in (*range(1, FIRST), "once", "twice", "silenced", "timed"):
        assert not re.search(r"ipykernel|<timed|Traceback", str(cells[key].outputs))
        assert "xla-callbacks" not in printed(cells[key], "stderr")


def test_a_training_cell_runs_again_and_its_site_can_be_silenced(cells):
    sites = [re.findall(r"^\[.*\]$", printed(cells[name]), re.MULTILINE)[-1] for name in list(MORE)[:4]]
    assert sites == [f"[('cell {FIRST}', 5)]", f"[('cell {FIRST + 1}', 5)]", "[]", f"[('cell {FIRST + 3}', 6)]"]
    assert "16 steps" in printed(cells["twice"]) and "attempt 2" in printed(cells["twice"])
    assert READ in printed(cells["timed"])


@pytest.mark.parametrize("trainer", ["lightning", "huggingface"])
def test_a_callback_shows_itself_before_during_and_after_training(cells, trainer):
    before, *during, after = (text for text in shown(cells[trainer]) if text.startswith("<XLAProfiler"))
    assert before.startswith("<XLAProfiler: no run has begun") and after.startswith("<XLAProfiler: finished, 4 steps")
    assert during and all(text.startswith("<XLAProfiler: running") for text in during)
    assert sum("<iframe" in page for page in shown(cells[trainer], "text/html")) == len(during) + 1
