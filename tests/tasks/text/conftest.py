import pytest

from tests.support.text import saved


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    """The folder of a tiny GPT-2 with its tokenizer."""
    return saved(tmp_path_factory.mktemp("lm"))
