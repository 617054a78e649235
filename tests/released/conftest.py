import pytest
from releases import COMMITS, build_release


@pytest.fixture(scope="session", params=COMMITS)
def release(request):
    return build_release(request.param)
