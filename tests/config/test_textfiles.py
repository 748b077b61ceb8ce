from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ppo_mpi.base.files import read_text
from tests.support.runs import heard


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example("Ã©Ã©\n\n", "utf-8")
@example("# coding: cp1252\ncafé", "utf-8")
@example("", "utf-8-sig")
@example("上", "utf-16")
@example("lr = 1", "utf-16-be")
@example("lr = 1", "utf-16-le")
@example("上海\n北京\n", "utf-16-le")
def test_unicode_is_read_as_it_was_written_however_odd_it_looks(text, encoding):
    Path("file").write_bytes(text.encode(encoding))
    with heard(pytest.fail):
        assert read_text("file") == text


@pytest.mark.parametrize("lines", [1, 5000])
@pytest.mark.parametrize(
    "line",
    [
        "A café",
        "Það er þú",
        "Ça coûte 5 €",
        "“Hi” – they said…",
        "é€",
        "«CAFÉ» €€€€€",
        "“CAFÉ” à 5€",
    ],
)
def test_windows_1252_is_read_with_a_warning(line, lines):
    Path("file").write_bytes(f"{line}\r\n".encode("cp1252") * lines)
    warnings = []
    with heard(warnings.append):
        assert read_text("file") == f"{line}\n" * lines
    assert ["Windows-1252" in warning for warning in warnings] == [True]
