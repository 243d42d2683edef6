import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["own_loop", "lightning_module"])
def test_example_training_loop_produces_robust_model(name):
    result = runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")["result"]
    assert result.clean_accuracy > 0.6 and result.robust_accuracy > 0.45
