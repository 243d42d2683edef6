import json
from pathlib import Path

from cli_helpers import MODEL_FLAG, run_cli


def test_eval_after_train_matches_final_evaluation(capsys):
    overrides = "closing.limit=20 closing.attacks=fgsm train_samples=512 validation.size=16"
    assert run_cli(f"train --data sample --epochs 1 --set {overrides} batch_size=32") == 0
    out, err = capsys.readouterr()
    assert "seeded subset of 20" in out and "95% interval" in out
    assert "linf 0.1" in err and "PGD-10" in err and "samples/s" in err and "\x1b" not in err
    assert run_cli("eval runs/sample-small-atss-1 --attacks fgsm,cw-2 --limit 20 --json") == 0
    summary = json.loads(capsys.readouterr().out)
    final = json.loads(Path("runs/sample-small-atss-1/evaluations/closing.json").read_text())
    assert summary["clean_accuracy"] == final["clean_accuracy"]
    assert summary["accuracy_after"]["fgsm"] == final["robust_accuracy"]


def test_eval_run_and_its_weights_give_equal_results(trained_run, capsys):
    flags = f"{MODEL_FLAG} --attacks pgd-5 --limit 100 --json"
    assert run_cli(f"eval {trained_run.path} {flags}") == 0
    run_summary = json.loads(capsys.readouterr().out)
    assert run_cli(f"eval --weights {trained_run.path}/best.safetensors --data sample {flags}") == 0
    weights_summary = json.loads(capsys.readouterr().out)
    assert (
        run_summary["per_class"] == weights_summary["per_class"]
        and "Trouser" in run_summary["per_class"]
    )


def test_eval_without_json_prints_text_summary(trained_run, capsys):
    flags = f"{MODEL_FLAG} --norm l2 --eps 1 --curve 1/2 --limit 30 --checkpoint last"
    assert run_cli(f"eval {trained_run.path} {flags}") == 0
    out = capsys.readouterr().out
    assert "fast, at l2 1" in out and "at eps 1/2" in out and "worst class" in out
    assert "autoattack" not in out.lower()


def test_train_recipe_with_custom_model_requires_model_flag(capsys):
    Path("untrusted.py").write_text("open('ran', 'w').close()\nfrom toy_models import TinyNet")
    Path("recipe.toml").write_text(
        'model = "untrusted:TinyNet"\nsteps = 2\nvalidation.size = 16\nclosing.limit = 0'
    )
    assert run_cli("train --data sample --recipe recipe.toml") == 2
    assert "allow that with --model" in capsys.readouterr().err and not Path("ran").exists()
    assert run_cli("train --data sample --recipe recipe.toml --model untrusted:TinyNet") == 0
    assert Path("ran").exists()
