from pathlib import Path

import pytest

from gpulinks import InputError, read_page


def test_url_accepts_a_path():
    assert read_page(b'<img src="a.jpg">', url=Path("site/page.html")) == read_page(
        b'<img src="a.jpg">', "site/page.html"
    )


def test_path_as_html_bytes_raises_input_error():
    with pytest.raises(InputError, match="html_bytes must be bytes or str, not PosixPath"):
        read_page(Path("page.html"))
