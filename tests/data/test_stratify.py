import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen.data.stratify import stratify_indices


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0, 0.4))
def test_stratify_indices_any_prefix_is_stratified(counts, fraction):
    counts = torch.tensor(counts)
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    indices = stratify_indices(labels, torch.randperm(len(labels)))
    assert sorted(indices.tolist()) == list(range(len(labels)))
    size = min(int(fraction * len(labels)), len(labels) - len(counts))
    held_out_counts = labels[indices[:size]].bincount(minlength=len(counts))
    assert (held_out_counts < counts).all()
    assert ((held_out_counts - fraction * counts).abs() <= 1 + len(counts) / 2).all()
