"""The demo's network."""

from __future__ import annotations

from torch import Tensor, nn

EMBEDDING_SIZE = 128
FEATURE_MAP_SIZE = 7
# The width multiplier, kernel size and stride of each convolution.
_CONVOLUTIONS = ((1, 4, 4), (1, 3, 1), (2, 3, 2), (2, 3, 1), (4, 3, 2), (4, 3, 1))


class SmallNet(nn.Module):
    """A network of six convolutions that embeds 112 x 112 faces.

    Args:
        width: The channel count of the first two convolutions. The last two have four times as many.
        embedding_size: The length of an embedding.
    """

    def __init__(self, width: int = 32, embedding_size: int = EMBEDDING_SIZE) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        in_channels = 3
        for multiplier, kernel_size, stride in _CONVOLUTIONS:
            out_channels = multiplier * width
            layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size % 2, bias=False))
            layers.append(nn.BatchNorm2d(out_channels))
            layers.append(nn.ReLU(inplace=True))
            in_channels = out_channels
        self.trunk = nn.Sequential(*layers)
        self.embed = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_channels * FEATURE_MAP_SIZE**2, embedding_size, bias=False),
            nn.BatchNorm1d(embedding_size),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Embed a batch of faces.

        Args:
            images: RGB images (N, 3, 112, 112) in [-1, 1].

        Returns:
            Unnormalized embeddings (N, `embedding_size`).
        """
        return self.embed(self.trunk(images))
