import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.text.tokens import extract_file_name_words, split_sentences


@pytest.mark.parametrize(
    ("image_reference", "expected"),
    [
        ("img/RedFox_02-300x200.jpg", "Red Fox"),
        ("https://example.org/cats/Golden%20Gate+bridge.JPG.webp?width=large#top", "Golden Gate bridge"),
        ("NASALaunch-1969-1920x1080.png", "NASA Launch 1969"),
        ("IMG_0042-scaled.jpeg", ""),
        ("9f8ab77ce0d14aa2.jpg", ""),
        ("harbour-3f2a9c1e-77ab-4cde-8abc-0123456789ab.jpg", "harbour"),
        ("ff0d-9eca-cafe2.jpg", "cafe"),
        ("aK3xz9Qb7mP.jpg", ""),
        ("façade_长城.png", "façade 长城"),
        ("data:image/png;base64,AAAA/horse", ""),
    ],
)
def test_extract_file_name_words(image_reference, expected):
    assert extract_file_name_words(image_reference) == expected


@pytest.mark.parametrize(
    "expected",
    [
        ["A dog runs.", "a cat sleeps!", "Why?"],
        ["Dr. J. Smith paid 3.50 to the U.S. Army, e.g. in Fig. 2.", "He left."],
        ['She said "stop."', "(It did.)", "Good"],
        ["猫が好き。", "「犬は？」", "はい"],
        [],
    ],
)
def test_split_sentences(expected):
    assert split_sentences(" ".join(expected)) == expected
    assert split_sentences("\n".join(expected)) == expected


@settings(derandomize=True, deadline=None)
@given(st.text('aA. !?\n。"%/_1'))
def test_sentence_split_is_lossless_and_file_name_words_have_no_punctuation(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())
    assert not set(extract_file_name_words(text)) & set("./_%")
