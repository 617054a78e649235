import pytest
from whole_models import QWEN3, Model

pytest.register_assert_rewrite("host")


@pytest.fixture
def qwen3(tmp_path):
    return Model(QWEN3).save(tmp_path)
