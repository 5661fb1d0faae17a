"""Tiny models that separate the built-in identities. They are fitted in closed form, which is faster than training."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin.data import to_model_input
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.models.small import SmallNet


class Recognizer(nn.Module):
    """Pooled pixels and one linear layer. The first layer has the scale (pixel - mean) / std folded into it."""

    def __init__(self, mean=127.5, std=127.5):
        super().__init__()
        self.pool = nn.Conv2d(3, 1, 8, stride=8)
        self.linear = nn.Linear(14 * 14, 40)
        weight, bias = fit_linear_layer()
        with torch.no_grad():
            self.pool.weight.fill_(std / 127.5 / (3 * 8 * 8))
            self.pool.bias.fill_(mean / 127.5 - 1)
            self.linear.weight.copy_(weight)
            self.linear.bias.copy_(bias)

    def forward(self, inputs):
        return self.linear(self.pool(inputs).tanh().flatten(1))


@functools.cache
def fit_linear_layer():
    return fit_classifier(lambda images: F.avg_pool2d(images.mean(1), 8).tanh().flatten(1), regularization=0.1)


def make_fitted_small_net():
    """Return a SmallNet with random convolutions and a fitted last layer."""
    torch.manual_seed(0)
    network = SmallNet()
    for layer in network.trunk[1::3]:
        layer.momentum = None
    with torch.no_grad():
        network.trunk(to_model_input(torch.from_numpy(load_built_in_images()[0][::10])))  # Sets BatchNorm's statistics.
        network.eval()
        weight, bias = fit_classifier(lambda images: network.trunk(images).flatten(1), regularization=1000)
        projection = torch.linalg.qr(torch.randn(128, 40)).Q
        network.embed[1].weight.copy_(projection @ weight)
        network.embed[2].bias.copy_(projection @ bias)
    return network


def fit_classifier(compute_features, regularization):
    """Regress centered one-hot labels on features of the built-in faces and their mirrors. Return weight and bias."""
    images, labels = load_built_in_images()
    images = to_model_input(torch.from_numpy(images))
    features = torch.cat([compute_features(batch) for batch in torch.cat([images, images.flip(3)]).split(32)])
    feature_mean = features.mean(0)
    centered = features - feature_mean
    targets = F.one_hot(torch.as_tensor(labels).long().repeat(2)).float() - 1 / 40
    gram = centered @ centered.T + regularization * torch.eye(len(centered))
    weight = torch.linalg.solve(gram, targets).T @ centered
    return weight, -weight @ feature_mean
