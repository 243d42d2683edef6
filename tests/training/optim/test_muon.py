import pytest
import torch

from toughen.training.optim.muon import orthogonalize


@pytest.mark.parametrize("shape", [(16, 60), (60, 16)])
def test_orthogonalize_any_shape_keeps_singular_vectors_and_equalizes_values(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    core = u.T @ orthogonalize(u * torch.linspace(0.1, 1, 16) @ vh, torch.float32) @ vh.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_orthogonalize_on_the_gram_matrix_matches_direct_iteration(rank):
    matrix = torch.randn(64, rank) @ torch.randn(rank, 288)
    expected = orthogonalize(matrix.double(), torch.float64).float()
    assert torch.dist(orthogonalize(matrix, torch.float32), expected) < 1e-3 * expected.norm()
