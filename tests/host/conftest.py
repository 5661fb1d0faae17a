import pytest

from tests.host.harness import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
