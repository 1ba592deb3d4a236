import pytest

from resilient_optim.serialization.store import open_store
from tests.s3_servers import minio_server, moto_server, s3_server  # noqa: F401
from tests.serialization.store.emulators import azure_endpoint, gcs_endpoint  # noqa: F401
from tests.serialization.store.places import PLACES, Place


@pytest.fixture(params=PLACES)
def place(request):
    """An empty directory on each kind of store."""
    return Place(*PLACES[request.param](request))


@pytest.fixture
def store(place):
    return open_store(place.url, place.options)
