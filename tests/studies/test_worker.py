import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from study_helpers import MODEL, STUDY_TOML, list_run_paths, read_table, run_study

import toughen

pytestmark = pytest.mark.usefixtures("study_files")

PLUGIN = """
from dataclasses import dataclass
from toughen.methods import StatelessMethod

@dataclass(frozen=True)
class Identity(StatelessMethod):
    def perturb(self, model, x, y):
        return x
"""
SCRIPT = f"""
import toughen
from plugin import Identity

with open("executions.txt", "a") as file:
    file.write("x")
toughen.methods.METHODS["identity"] = Identity
settings = {{"method": "identity", "seeds": [0], "epochs": 1}}
toughen.study("s.toml", model="{MODEL}", settings=settings)
"""


def test_study_after_sigkill_resumes_to_same_table_without_retraining():
    command = [sys.executable, "-m", "toughen", "study", "s.toml", "--model", MODEL]
    with subprocess.Popen(command) as process:
        while len(list(Path().glob("studies/s/runs/*/curves.png"))) < 3:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    finished = [
        path.with_name("last.safetensors") for path in Path().glob("studies/*/*/*/curves.png")
    ]
    modification_times = [path.stat().st_mtime_ns for path in finished]
    assert len(finished) < 6
    assert read_table()[0]["best fgsm"]  # from the finished trials
    assert run_study("s.toml") == run_study("s.toml --out uninterrupted --device cpu cpu") == 0
    assert read_table() == read_table("uninterrupted")
    assert [path.stat().st_mtime_ns for path in finished] == modification_times


def test_start_worker_script_without_main_check_runs_once_with_registered_method():
    Path("s.toml").write_text(STUDY_TOML.partition("[arms")[0])
    Path("plugin.py").write_text(PLUGIN)
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    [[run_path]] = list_run_paths()
    assert toughen.Run(run_path).record["recipe"]["method"]["name"] == "identity"
    assert Path("executions.txt").read_text() == "x"


def test_check_importable_method_in_main_module_raises_input_error(monkeypatch):
    method_class = type("Local", (toughen.methods.PGD,), {"__module__": "__main__"})
    monkeypatch.setitem(toughen.methods.METHODS, "local", method_class)
    with pytest.raises(toughen.InputError, match="__main__:Local is defined in the calling script"):
        toughen.study("s.toml", model=MODEL, settings={"method": "local"})
    assert not Path("studies").exists()
