import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.models.losses import IdentityLoss, compute_triplet_loss


@given(st.integers(2, 4), st.integers(2, 3), st.booleans(), st.integers(0, 1000))
def test_triplet_loss_matches_the_paper_equation(person_count, walks_per_person, anchor_as_positive, seed):
    embeddings = 0.1 * torch.randn(  # some distances are within the margin
        person_count * walks_per_person, 2, 3, generator=torch.Generator().manual_seed(seed)
    )
    means = []
    for part in embeddings.unbind(1):
        terms = [
            0.2 + (part[a] - part[p]).norm() - (part[a] - part[n]).norm()
            for a, p, n in product(range(len(part)), repeat=3)
            if a // walks_per_person == p // walks_per_person != n // walks_per_person
            and (anchor_as_positive or a != p)
        ]
        active = [term for term in terms if term > 0]
        means.append(sum(active) / max(len(active), 1))
    loss, _ = compute_triplet_loss(embeddings, walks_per_person, 0.2, anchor_as_positive)
    assert loss.item() == pytest.approx(float(sum(means)) / 2, abs=1e-5)


def test_identical_embeddings_have_finite_gradients():
    embeddings = torch.ones(4, 2, 3, requires_grad=True)
    compute_triplet_loss(embeddings, 2, 0.2)[0].backward()
    assert embeddings.grad.isfinite().all()


def test_identity_loss_matches_an_analytic_value():
    loss = IdentityLoss(1, 2, 2, bn_neck=True, scale=2, smoothing=0)
    loss.classes.weight.data = torch.tensor([[[3.0, -1], [3, -1]]])
    # Batch norm leaves +-(1, 1), so the cosines are +-1.
    actual = loss(torch.tensor([[[5.0, 9]], [[1, 2]]]), torch.tensor([0, 1]))
    assert actual.item() == pytest.approx(math.log(1 + math.exp(-4)), rel=1e-3)
