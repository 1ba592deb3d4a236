import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest

from tests.s3_servers import moto_server  # noqa: F401


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Its state, with the precision, is shared by the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
