"""Adds a motion blur to the search. `config` serves `darface train motion_blur.py` and `DArFace.attach`."""

import torch
import torch.nn.functional as F

from darface_plugin import AdversarialDeformer, Deformation, SearchRange


class MotionBlur(Deformation):
    ranges = {"motion": SearchRange(low=-0.1, high=0.1, step=0.03, size=2)}  # x and y, in half-widths

    def forward(self, images, parameters):
        identity = torch.eye(2, 3, device=images.device).expand(len(images), 2, 3)
        grid = F.affine_grid(identity, images.shape, align_corners=False)
        grids = [grid + time * parameters["motion"][:, None, None] for time in (-1, -0.5, 0, 0.5, 1)]
        frames = [F.grid_sample(images, grid, padding_mode="border", align_corners=False) for grid in grids]
        return torch.stack(frames).mean(0)


config = {"deformer": AdversarialDeformer(extra_deformations=[MotionBlur()])}
