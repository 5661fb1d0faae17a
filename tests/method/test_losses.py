"""The contrastive and anchor losses, against their formulas in NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from darface_plugin import AnchorLoss, ContrastiveConsistencyLoss, DArFaceError


def test_contrastive_loss_is_one_minus_mean_cosine_similarity():
    global_features, local_features = np.random.default_rng(0).normal(size=(2, 6, 9))
    cosines = [x @ y / np.sqrt((x @ x) * (y @ y)) for x, y in zip(global_features, local_features)]
    inputs = (torch.tensor(global_features, requires_grad=True), torch.tensor(local_features, requires_grad=True))
    assert ContrastiveConsistencyLoss()(*inputs).item() == pytest.approx(1 - np.mean(cosines), abs=1e-12)
    assert torch.autograd.gradcheck(ContrastiveConsistencyLoss(), inputs)


def test_contrastive_loss_does_not_overflow_in_half_precision():
    features = torch.full((2, 512), 300.0).half()
    loss = ContrastiveConsistencyLoss()(features, -features)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(2)


def test_contrastive_loss_rejects_mismatched_shapes():
    with pytest.raises(DArFaceError, match=r"\(19, 8\) and \(13, 8\)"):
        ContrastiveConsistencyLoss()(torch.ones(19, 8), torch.ones(13, 8))


def test_anchor_loss_matches_its_formula():
    embeddings = F.normalize(torch.randn(4, 5, dtype=torch.float64))
    anchors = F.normalize(torch.randn(4, 5, dtype=torch.float64))
    bank = F.normalize(torch.randn(9, 5, dtype=torch.float64))

    def compute_softmax_over_bank(queries):
        weights = np.exp(16 * (queries @ bank.T).numpy())
        return weights / weights.sum(1, keepdims=True)

    anchor_probabilities = compute_softmax_over_bank(anchors)
    probabilities = compute_softmax_over_bank(embeddings)
    kl_divergence = (anchor_probabilities * np.log(anchor_probabilities / probabilities)).sum(1)
    cosine_distance = 1 - (embeddings * anchors).sum(1).numpy()
    expected = np.mean(cosine_distance + 0.2 * kl_divergence)
    assert AnchorLoss()(3 * embeddings, 2 * anchors, bank).item() == pytest.approx(expected)
    assert torch.autograd.gradcheck(lambda inputs: AnchorLoss()(inputs, anchors), embeddings.requires_grad_())
