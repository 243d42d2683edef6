from copy import deepcopy

from report_fixtures import make_evaluation

from toughen.reports.text import describe_evaluation, describe_run


def test_describe_run_lists_only_active_loss_terms(trained_run):
    record = deepcopy(trained_run.record)
    assert "consistency" not in "".join(describe_run(record, "run"))
    record["recipe"]["loss"] |= {"consistency": 2.0, "divergence": "kl"}
    text = "".join(describe_run(record, "run"))
    assert "consistency 2.0, divergence kl" in text and "teacher" not in text


def test_describe_run_budget_of_one_has_singular_unit(trained_run):
    record = deepcopy(trained_run.record)
    for epochs, expected in [(1, "1 epoch,"), (2, "2 epochs,")]:
        record["recipe"] |= {"epochs": epochs, "steps": None, "minutes": None}
        assert expected in "".join(describe_run(record, "run"))


def test_describe_evaluation_unreliable_result_shows_only_upper_bounds():
    text = "\n".join(describe_evaluation(make_evaluation(0.72, reliable=False), detailed=True))
    assert "at most 72.00%  UNRELIABLE: an upper bound that should not be trusted" in text
    assert "interval" not in text and text.count("72.0") == text.count("at most 72.0")


def test_describe_evaluation_optional_findings_are_labeled():
    evaluation = make_evaluation(
        model_access="labels",
        split="fog",
        min_radius={"median": 0.04, "median_correct": None, "area": 0.05, "not_found": 3},
        target_class={"name": "cat", "samples": 900, "clean_rate": 0.01, "success_rate": 0.2}
        | {"success_interval": (0.1, 0.3)},
        transfer={"file": "a", "source_model": "b", "accuracy": 0.7, "attempts": 9, "successes": 4},
    )
    text = "\n".join(describe_evaluation(evaluation))
    assert "fast (black-box)" in text and "only the model's predicted labels" in text
    assert "in the split fog" in text and "median 10.2/255 over all samples" in text
    assert "at least 20.0% of 900" in text and text.count("not a robust accuracy") == 2
