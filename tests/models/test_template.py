import pytest
import torch

from gaitcli.models.template import Template, extend_template, fit_template


def test_fitted_template_improves_rank1_under_within_person_variation():
    torch.manual_seed(0)
    labels = torch.arange(100).repeat_interleave(4)
    nuisance = torch.randn(400, 1, 16) * (torch.arange(16) < 2) * 8
    embeddings = 10 + torch.randn(100, 1, 16)[labels] + nuisance + 0.1 * torch.randn(400, 1, 16)

    def compute_rank1(template):
        projected, test_labels = template(embeddings[200:]), labels[200:]
        nearest = (projected @ projected.T).fill_diagonal_(-1).argmax(1)
        return (test_labels[nearest] == test_labels).float().mean()

    assert compute_rank1(fit_template(embeddings[:200])) > compute_rank1(Template()) + 0.05


@pytest.mark.parametrize("has_projection", [True, False])
def test_extending_a_template_again_replaces_its_skeleton_dimensions(has_projection):
    torch.manual_seed(0)
    template = Template(torch.randn(640) / 100, torch.randn(640, 512) if has_projection else None)
    first, second = torch.randn(2, 80, 1, 64)
    actual = extend_template(extend_template(template, 640, first, 0.1), 640, second, 0.1)
    torch.testing.assert_close(actual.state_dict(), extend_template(template, 640, second, 0.1).state_dict())
