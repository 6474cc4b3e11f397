import pytest

from tests.support import methods


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    methods.make_assets(folder)
    return folder


@pytest.fixture
def jobs(files):
    return methods.jobs(files)
