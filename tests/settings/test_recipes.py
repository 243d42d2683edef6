import pytest

from toughen.settings.loading import load_recipe
from toughen.training.optim.schedules import compute_lr_scale


@pytest.mark.parametrize(
    ("name", "first_epochs"), [("trades-paper", [75]), ("mart-paper", [75, 90, 100])]
)
def test_paper_recipe_cuts_lr_at_authors_one_based_epochs(name, first_epochs):
    recipe = load_recipe(name, {})
    for epoch in range(1, recipe.epochs + 1):
        expected = 0.1 ** sum(epoch >= first for first in first_epochs)
        progress = (epoch - 0.5) / recipe.epochs
        assert compute_lr_scale(recipe.schedule, progress) == pytest.approx(expected)


def test_mart_paper_step_is_authors_fraction_of_eps():
    assert load_recipe("mart-paper", {}).method["step"] == "7/31"


def test_fgsm_paper_peak_lr_is_authors_default():
    assert load_recipe("fgsm-paper", {}).optimizer.lr == 0.2
