import pytest

from tests.s3_servers import minio_server, moto_server, s3_server  # noqa: F401
from tests.serialization.store.places import PLACES
from tools.campaigns.subject import Place, Subject


@pytest.fixture(params=["local", "memory", "moto", "minio"])
def anywhere(request):
    return Place(*PLACES[request.param](request))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def disk(root):
    return Place(str(root))


@pytest.fixture
def subject():
    return Subject()
