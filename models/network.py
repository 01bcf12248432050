"""The interface of a gait network, as training, evaluation and enrolment use it."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn


class GaitNetwork(nn.Module):
    """Maps walks to embeddings. Walks are concatenated along the first axis (packed), without padding.

    Attributes:
        config: A frozen, keyword-only dataclass of JSON values. `type(self)(config)` rebuilds the network.
        config_class: The class of `config`. Only a network outside `catalog.ARCHITECTURES` needs it.
        parts: Number of parts in an embedding.
        width: Dimensions of each part.
        uses_keypoints: Whether `forward` reads `keypoints`.
        requires_aligned_keypoints: Whether keypoints warp the features, and so must overlay the silhouettes.
    """

    config: Any
    config_class: ClassVar[Any]
    parts: int
    width: int
    uses_keypoints: bool
    requires_aligned_keypoints = False

    def forward(self, silhouettes: Tensor, keypoints: Tensor, lengths: Sequence[int]) -> Tensor:
        """Embed packed walks.

        Args:
            silhouettes: [sum(lengths), 64, 44], from 0 to 1.
            keypoints: [sum(lengths), 17, 3]: x and y in silhouette pixels, and confidence.
            lengths: Frame count of each walk.

        Returns:
            [walks, parts, width], the input of the triplet loss and of the `Template`.
        """
        raise NotImplementedError
