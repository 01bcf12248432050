"""Projection of a network's per-part embedding to the unit-norm embedding that a gallery stores."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DIMENSIONS, SKELETON_DIMENSIONS = 512, 48


class Template(nn.Module):
    """L2-normalizes each part, then centres, projects and L2-normalizes the concatenated parts.

    Args:
        centre: Mean embedding to subtract, [parts * width], or None.
        projection: Projection matrix, [parts * width, dimensions], or None.
    """

    def __init__(self, centre: Tensor | None = None, projection: Tensor | None = None) -> None:
        super().__init__()
        self.centre: Tensor | None
        self.projection: Tensor | None
        self.register_buffer("centre", None if centre is None else centre.float())
        self.register_buffer("projection", None if projection is None else projection.float())

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` [walks, parts, width] to [walks, dimensions], for comparison by dot product."""
        features = functional.normalize(embeddings.float(), dim=2).flatten(1)
        if self.centre is not None:
            features = features - self.centre
        if self.projection is not None:
            features = features @ self.projection
        return functional.normalize(features, dim=1)


def fit_template(embeddings: Tensor) -> Template:
    """Fit a template to `embeddings` [walks, parts, width] by PCA, keeping `DIMENSIONS` components.

    With fewer than 2 * parts * width walks the covariance is unreliable, and the template only centres.
    """
    features = functional.normalize(embeddings.float(), dim=2).flatten(1)
    if len(features) < 2 * features.shape[1]:
        return Template(features.mean(0))
    components = torch.linalg.eigh(features.T.cov()).eigenvectors  # in ascending order of variance
    return Template(features.mean(0), components[:, -DIMENSIONS:].flip(1))


def extend_template(template: Template, input_size: int, embeddings: Tensor, fraction: float) -> Template:
    """Return a GaitRef template whose last `SKELETON_DIMENSIONS` come from the skeleton branch.

    Args:
        template: Template of the silhouette encoder, or of a GaitRef whose skeleton dimensions to replace.
        input_size: parts * width of the silhouette encoder.
        embeddings: Output of the skeleton branch, [walks, parts, width].
        fraction: Approximate fraction of an embedding's squared norm that the skeleton dimensions get.
    """
    features = functional.normalize(embeddings.float(), dim=2).flatten(1).cpu()
    variances, components = (x[..., -SKELETON_DIMENSIONS:] for x in torch.linalg.eigh(features.T.cov()))
    centre = torch.zeros(input_size) if template.centre is None else template.centre[:input_size]
    projection = torch.eye(input_size)
    if template.projection is not None:
        has_skeletons = len(template.projection) > input_size
        end_column = -SKELETON_DIMENSIONS if has_skeletons else DIMENSIONS - SKELETON_DIMENSIONS
        projection = template.projection[:input_size, :end_column]
    silhouette_variance = input_size / embeddings.shape[2] - centre.square().sum()  # each part has norm 1
    scale = (fraction / (1 - fraction) * silhouette_variance / variances.sum()).sqrt()
    return Template(torch.cat([centre, features.mean(0)]), torch.block_diag(projection, scale * components))
