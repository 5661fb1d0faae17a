"""The one menpo function that eval_ijbc.py uses. This is a namespace package, so an installed menpo shadows it."""

import matplotlib


def sample_colours_from_colourmap(count: int, name: str) -> list:
    """Return `count` evenly spaced RGB colours from the matplotlib colormap `name`."""
    return [matplotlib.colormaps[name](index / count)[:3] for index in range(count)]
