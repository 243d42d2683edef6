"""The installed distribution's metadata."""

from importlib.metadata import requires


def test_requirements_have_no_upper_bounds_or_urls():
    requirements = [line.partition(";")[0] for line in requires("toughen")]
    assert any(line.startswith("torch>=") for line in requirements)
    for operator in ("<", "==", "~=", "@"):
        assert not [line for line in requirements if operator in line]
