"""Robust accuracy as a function of eps."""

from collections.abc import Iterable
from dataclasses import replace

from toughen.evaluation.accumulator import ResultAccumulator
from toughen.evaluation.attack_plan import AttackPlan
from toughen.evaluation.runner import AttackRunner
from toughen.threat import Threat


def trace_curve(
    runner: AttackRunner, plan: AttackPlan, threats: Iterable[Threat]
) -> dict[float, ResultAccumulator]:
    """Attack under each of `threats`, in order of distance from the eps of `runner`.

    An adversarial example is valid at every larger eps, and a sample that is robust at one eps
    counts as robust at smaller ones. Only the undetermined samples are attacked.

    Args:
        runner: Has finished `plan` under the main threat.
        plan: The attacks.
        threats: The main threat with other values of eps.

    Returns:
        The results by ascending eps, including those of `runner`.
    """
    main_eps, main_results = runner.threat.eps, runner.results
    curve = {main_eps: main_results}
    at_smallest_eps = at_largest_eps = main_results
    for threat in sorted(threats, key=lambda threat: abs(threat.eps - main_eps)):
        is_known_robust = at_smallest_eps.correctness == 1
        if threat.eps > main_eps:
            correctness = at_largest_eps.correctness
        else:
            correctness = runner.context.clean.correctness.masked_fill(is_known_robust, 0)
        results = ResultAccumulator(
            correctness, failed_gradient_check=main_results.failed_gradient_check
        )
        plan.run(replace(runner, threat=threat, results=results))
        if threat.eps > main_eps:
            at_largest_eps = results
        else:
            results.correctness.masked_fill_(is_known_robust, 1)
            at_smallest_eps = results
        curve[threat.eps] = results
    return dict(sorted(curve.items()))
