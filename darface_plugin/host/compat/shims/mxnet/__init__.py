"""A shim for the part of mxnet that reads and writes face datasets. It cannot run networks.

Functions and their parameters have the names that they have in mxnet.
"""

import sys

from . import gluon, image, ndarray, recordio

nd = sys.modules[f"{__name__}.nd"] = ndarray
img = sys.modules[f"{__name__}.img"] = image

__all__ = ["gluon", "image", "img", "nd", "ndarray", "recordio"]


def __getattr__(name: str) -> None:
    raise AttributeError(
        f"mxnet.{name}: darface-plugin's mxnet shim implements only {', '.join(__all__)}. "
        "For anything else, install mxnet 1.9.1 with NumPy 1.23."
    )
