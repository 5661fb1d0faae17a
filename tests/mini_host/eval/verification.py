import pickle

import mxnet as mx
import numpy as np
import torch
from scipy import interpolate


def load_bin(path, image_size):
    with open(path, "rb") as file:
        encoded, is_genuine = pickle.load(file)
    pixels = np.stack([mx.image.imdecode(image).asnumpy() for image in encoded])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float(), np.array(is_genuine)


@torch.no_grad()
def test(data_set, backbone, batch_size, nfolds=10):
    pixels, is_genuine = data_set
    images = pixels / 127.5 - 1
    features = (backbone(images) + backbone(images.flip(3))).cpu()
    distances = 2 - 2 * torch.cosine_similarity(features[::2], features[1::2]).numpy()
    thresholds = np.arange(0, 4.1, 0.01)
    accepted = distances < thresholds[:, None]
    interpolate.interp1d(accepted[:, ~is_genuine].mean(1), thresholds, kind="slinear")
    accuracy = (accepted == is_genuine).mean(1).max()
    return 0.0, 0.0, accuracy, 0.0, features.norm(dim=1).mean().item(), [features]
