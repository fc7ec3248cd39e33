"""Detectors based on the distance to the training images in the encoder's feature space."""

import torch
from torch import Tensor

from sigmadepth.ood.detector import EmbeddingDetector

NEIGHBOUR_COUNT = 5


class Mahalanobis(EmbeddingDetector):
    """Score by the distance from a Gaussian that is fitted to the training images' embeddings."""

    weights = "mahalanobis"
    centre: Tensor
    whitening: Tensor

    def compute_buffers(self, embeddings: Tensor) -> dict[str, Tensor]:
        from sklearn.covariance import ledoit_wolf  # slow to import, and prediction does not need it

        # The covariance is shrunk towards the identity, since there are often fewer images than dimensions.
        covariance = torch.from_numpy(ledoit_wolf(embeddings.double().numpy())[0])
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        return {
            "centre": embeddings.mean(0),
            "whitening": (eigenvectors * eigenvalues.clamp(min=1e-12).rsqrt()).float(),
        }

    def compute_distance(self, embeddings: Tensor) -> Tensor:
        return ((embeddings - self.centre) @ self.whitening.to(embeddings.dtype)).square().mean(1).sqrt()


class NearestNeighbours(EmbeddingDetector):
    """Score by the mean cosine distance to the `NEIGHBOUR_COUNT` nearest training images."""

    weights = "knn"
    bank: Tensor

    def compute_buffers(self, embeddings: Tensor) -> dict[str, Tensor]:
        return {"bank": embeddings}

    def compute_distance(self, embeddings: Tensor) -> Tensor:
        similarities = embeddings @ self.bank.to(embeddings.dtype).T
        return 1 - similarities.topk(min(NEIGHBOUR_COUNT, len(self.bank))).values.mean(1)
