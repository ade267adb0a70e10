import pytest
import torch

from newtongue.training.optim import _orthogonalize


@pytest.mark.parametrize("rank", [1, 5, 32])
def test_the_gram_iteration_equals_the_direct_one_at_any_rank(rank):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(shape, generator=generator) for shape in ((32, rank), (rank, 160)))
    matrix = left * torch.logspace(0, -4, rank) @ right
    # Only float32 takes the Gram iteration.
    torch.testing.assert_close(_orthogonalize(matrix), _orthogonalize(matrix.double()).float(), atol=1e-3, rtol=0)
