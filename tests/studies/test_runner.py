from pathlib import Path

import pytest
from study_helpers import STUDY_TOML, read_table, run_study

pytestmark = pytest.mark.usefixtures("study_files")


def test_select_shard_all_shards_run_each_trial_once(recorded_steps):
    assert run_study("s.toml --shard 1/2") == 0
    assert len(recorded_steps) == 21 and "1 not finished" in read_table()[0]["runs"]
    assert run_study("s.toml --shard 0/2") == 0
    assert len(recorded_steps) == 42 and "not finished" not in read_table()[0].get("runs", "")


def test_run_trials_failed_and_guarded_trials_are_marked_and_others_finish(recorded_steps):
    arms = """[arms.case]
        failed.optimizer = { name = "sgd", lr = 1e30 }
        normal = {}
        recovered = { guard.enabled = true, optimizer = { name = "sgd", lr = 1e3 } }
    """
    Path("s.toml").write_text(STUDY_TOML.partition("[arms")[0] + arms)
    assert run_study("s.toml --set seeds=[0] guard.every=2") == 1
    failed, normal, recovered = read_table()
    assert failed["runs"] == "1 failed" and failed["best fgsm"] == "" and normal["best fgsm"]
    assert "altered by the guard" in recovered["runs"] and "altered" not in normal["runs"]
    assert "DivergenceError" in Path("studies/s/table.tex").read_text()
