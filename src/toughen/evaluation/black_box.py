"""The `fast` ensemble of a model that returns only scores or labels, under a query limit."""

import torch
from torch import Tensor

from toughen.attacks import APGD, PGD, ZOO, Attack, Boundary, RayS, Square
from toughen.attacks.gradient_estimation import ZOO_PROBE_QUERIES
from toughen.attacks.losses import compute_margin
from toughen.evaluation.distillation import distill_surrogate
from toughen.evaluation.gradient_probe import has_informative_scores, select_probe_samples
from toughen.evaluation.proxies import create_proxy
from toughen.evaluation.runner import AttackRunner
from toughen.parallel import process_group
from toughen.runtime.rng import fork_seeded_rng

# With fewer queries than this, or than an input has values, a result is unreliable.
_MIN_QUERY_LIMIT = 500
# For the checks of the model and the verification of examples.
_RESERVED_QUERIES = 40 + ZOO_PROBE_QUERIES
_SURROGATE_ATTACKS = (
    PGD(steps=10, step=1.0, decay=True),
    PGD(steps=4, step=1.5, loss="targeted-margin", decay=True),
    APGD(steps=30, loss="margin"),
)
_MAX_SURROGATE_ATTACK_QUERIES = 100  # if the model verifies every iterate
# Fractions of the queries that remain before each stage.
_DISTILLATION_FRACTION, _ESTIMATION_FRACTION, _SQUARE_FRACTION = 0.08, 0.8, 0.6
_LABEL_ESTIMATION_FRACTION = 0.95
_SQUARE_SCHEDULE_QUERIES = 5000
# If the scores are smooth at fewer samples, all samples get the label-only attacks.
_MIN_SMOOTH_FRACTION = 0.5
# Of all samples, so this bounds the error that label-only attacks add to a score-based result.
_MAX_LABEL_ONLY_FRACTION = 0.01
_STAGE_ORDER = ("zoo", "square", "boundary", "rays")


def run_black_box(runner: AttackRunner) -> None:
    """Attack a surrogate, and then run score-based and label-only attacks."""
    context, results = runner.context, runner.results
    if not results.is_robust.any():
        return
    query_limit = context.query_limit // context.verifier.eot_sample_count
    remaining = query_limit - _RESERVED_QUERIES
    indices = results.is_robust.nonzero()[:, 0]
    has_scores = _mark_usable_scores(runner, indices, remaining)
    if query_limit >= _MIN_QUERY_LIMIT:
        distillation_queries = int(_DISTILLATION_FRACTION * remaining)
        _attack_surrogate(runner, distillation_queries, bool(has_scores.any()))
        remaining -= distillation_queries + _MAX_SURROGATE_ATTACK_QUERIES
    stages = [
        (name, attack, indices[has_scores == use_scores])
        for use_scores in has_scores.unique().tolist()
        for name, attack in _plan_attacks(remaining, use_scores, runner.threat.norm)
    ]
    for name, attack, subset in sorted(stages, key=lambda stage: _STAGE_ORDER.index(stage[0])):
        runner.run_on_pairs(name, attack, subset, context.clean.targets[subset, 0])
    if problem := _find_reliability_problem(runner, indices, has_scores):
        results.is_reliable = False
        results.warnings.append(problem)


def _find_reliability_problem(
    runner: AttackRunner, indices: Tensor, has_scores: Tensor
) -> str | None:
    """Return why the attacks on `indices` may have left the accuracy too high, if they may."""
    context, results = runner.context, runner.results
    value_count = context.samples.load_batch(slice(1))[0].numel()
    min_limit = max(_MIN_QUERY_LIMIT, value_count) * context.verifier.eot_sample_count
    if context.query_limit < min_limit and results.is_robust.any():
        return (
            f"query_limit {context.query_limit:,} is too low for black-box attacks on this model, "
            f"so the robust accuracy may be far too high; set it to at least {min_limit:,}"
        )
    label_only_count = int(results.is_robust[indices[~has_scores]].sum())
    max_count = _MAX_LABEL_ONLY_FRACTION * results.sample_count if has_scores.any() else 0
    if label_only_count > max_count:
        return (
            f"{label_only_count:,} robust samples were attacked through labels alone, which can "
            "overstate robust accuracy by 10 points or more; pass a model with gradients or "
            "unrounded scores"
        )
    if results.is_robust[indices].all():
        # A service that caches or filters similar queries looks exactly like this.
        return (
            f"no black-box attack succeeded on any of {len(indices):,} samples, so nothing shows "
            "that the attacks work on this model; evaluate more samples or a larger eps"
        )
    return None


def _mark_usable_scores(runner: AttackRunner, indices: Tensor, queries: int) -> Tensor:
    """Return for each of `indices` whether its scores guide an attack better than its labels."""
    context, warnings = runner.context, runner.results.warnings
    if context.model_access != "scores":
        return torch.zeros(len(indices), dtype=torch.bool)
    if not has_informative_scores(runner, select_probe_samples(runner.results)):
        warnings.append(
            "the scores do not fall steadily toward the decision boundary, so the attacks used "
            "only the labels"
        )
        return torch.zeros(len(indices), dtype=torch.bool)
    attack = ZOO(max(1, int(_ESTIMATION_FRACTION * queries)))

    def mark_batch(batch_indices: Tensor) -> Tensor:
        x, y = context.samples.load_batch(batch_indices)

        def compute_margins(points: Tensor) -> Tensor:
            return context.model.query(points, y, y, compute_margin, compute_gradient=False).margin

        return attack.mark_smooth_samples(runner.threat, x, compute_margins).cpu()

    with fork_seeded_rng(context.samples.device, context.seed, "probe"):
        is_smooth = torch.cat(list(map(mark_batch, indices.split(context.attack_batch_size))))
    is_smooth = process_group.broadcast_object(is_smooth)
    uses_scores = is_smooth & (is_smooth.float().mean() >= _MIN_SMOOTH_FRACTION)
    if not is_smooth.all():
        warnings.append(
            f"the scores are rounded, saturated or noisy at {int((~is_smooth).sum()):,} of "
            f"{len(indices):,} attacked samples, so the attacks on {int((~uses_scores).sum()):,} "
            "used only the labels"
        )
    return uses_scores


def _attack_surrogate(runner: AttackRunner, queries_per_sample: int, use_scores: bool) -> None:
    context = runner.context
    if context.model.surrogate is None:
        query_count = queries_per_sample * int(runner.results.is_robust.sum())
        proxy = distill_surrogate(runner, query_count, use_scores)
    else:
        proxy = create_proxy("transfer", context.model.surrogate, context.verifier.batcher)
    proxy_runner = runner.with_proxy(proxy)
    for attack in _SURROGATE_ATTACKS:
        proxy_runner.run(proxy.name, attack)


def _plan_attacks(queries: int, use_scores: bool, norm: str) -> list[tuple[str, Attack]]:
    """Divide `queries` between the attacks. Each gets at least one."""
    stages: list[tuple[str, Attack]] = []

    def allocate_queries(fraction: float) -> int:
        return max(1, int(fraction * (queries - sum(attack.cost for _, attack in stages))))

    if use_scores:
        stages.append(("zoo", ZOO(allocate_queries(_ESTIMATION_FRACTION))))
        square_queries = allocate_queries(_SQUARE_FRACTION)
        pace = max(1, _SQUARE_SCHEDULE_QUERIES // square_queries)
        stages.append(("square", Square(square_queries, pace)))
    if norm != "linf":
        return [*stages, ("boundary", Boundary(allocate_queries(1.0)))]
    if not use_scores:
        stages.append(("boundary", Boundary(allocate_queries(_LABEL_ESTIMATION_FRACTION))))
    return [*stages, ("rays", RayS(allocate_queries(1.0)))]
