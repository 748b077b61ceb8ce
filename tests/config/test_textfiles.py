from pathlib import Path

import pytest

from ppo_mpi.base.files import read_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("prompt\nThe movie was\0\n", "utf-8"),
        ("one line", "utf-16-be"),
        ("この映画は\nその話は\n", "utf-16-le"),
    ],
)
def test_utf16_with_no_mark_is_told_from_utf8_with_a_stray_zero(text, encoding):
    Path("file").write_bytes(text.encode(encoding))
    assert read_text("file") == text
