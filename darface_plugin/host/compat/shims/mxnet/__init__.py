"""A shim for the part of mxnet that reads and writes face datasets. It cannot run networks.

Functions and their parameters have the names that they have in mxnet.
"""

import sys
from types import ModuleType

from . import image, ndarray, recordio

nd = sys.modules[f"{__name__}.nd"] = ndarray
img = sys.modules[f"{__name__}.img"] = image
# Of mxnet.gluon, forks use only the base class of datasets, which has no behaviour.
gluon = sys.modules[f"{__name__}.gluon"] = ModuleType("gluon")
vars(gluon)["data"] = sys.modules[f"{__name__}.gluon.data"] = ModuleType("data")
gluon.data.Dataset = type("Dataset", (), {})

__all__ = ["gluon", "image", "img", "nd", "ndarray", "recordio"]


def __getattr__(name: str) -> None:
    raise AttributeError(
        f"mxnet.{name}: darface-plugin's mxnet shim implements only {', '.join(__all__)}. "
        "For anything else, install mxnet 1.9.1 with NumPy 1.23."
    )
