import pytest
from remote import Web


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    web = Web(tmp_path_factory.getbasetemp())
    yield web
    web.close()
