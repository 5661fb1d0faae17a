import pytest

from darface_plugin.data import write_image
from tests.evaluation import sets


@pytest.fixture
def gallery_and_probes(tmp_path):
    """The directories of eight enrolled identities with three probes each, and of four non-enrolled identities."""
    for index, (label, image) in enumerate(zip(*sets.draw_faces(12))):
        role = "gallery" if index % 4 == 0 and label < 8 else "probes"
        write_image(tmp_path / role / f"p{label}" / f"{index}.png", image, sync=False)
    return tmp_path / "gallery", tmp_path / "probes"
