import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.settings import TextSettings
from gpulinks.text.analyzer import Analyzer
from gpulinks.text.vocabulary import WordCache

ANALYZER = Analyzer(TextSettings())


def extract_tags(text, language="en"):
    return ANALYZER.extract_tag_terms([text], language)[0]


def extract_stems(text, language="en"):
    return ANALYZER.extract_link_terms([text], language).ids.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man is sitting on a bench.", "man bench"),
        ("Two men and three children carry their skis.", "man child ski"),
        ("A bear stands next to the train.", "bear train"),
        ("A bowl in the bathroom sink.", "bowl bathroom sink"),
        ("The top of a mountain", "top mountain"),
        ("A cat on top of a car", "cat car"),
        ("We plant trees, and boats sink.", "tree boat"),
        ("An orange cat sniffs an orange.", "cat orange"),
        ("A woman painting a wall", "woman wall"),
        ("She can open a can.", "can"),
        ("Click the button.", "button"),
        ("People's knives, leaves and buses", "person knife leaf bus"),
        ("Zorblax met Okonkwo in Lagos in 1987.", "zorblax okonkwo lagos"),
        ("They thanked Governor Brown, and Drew was glad.", "governor brown drew"),
        ("It isn’t the dog’s smartphones", "dog smartphone"),
        ("Maps at https://example.org/maps?page=2 or from maps@example.org", "map"),
        ("A DOG IS SITTING IN THE SNOW", "dog snow"),
        ("The news about physics and gas", "news physics gas"),
    ],
)
def test_tags_are_the_lemmas_of_nouns(text, expected):
    assert extract_tags(text) == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two traffic lights", ["traffic light", "traffic", "light"]),
        ("He eats hot dogs", ["hot dog"]),
        ("Let's tour the U.S. by bus", ["united states", "bus"]),
        ("a pair of scissors", ["pair of scissors", "scissors"]),
        ("a large white laptop computer", ["laptop computer", "laptop", "computer"]),
        ("two wine glasses", ["wine glass", "wine", "glass"]),
        ("screen shots of stop signs", ["screenshot", "stop sign", "sign"]),
        ("a tv remote and a cup", ["tv", "remote", "cup"]),
        ("a teddy bear", ["teddy bear", "teddy"]),
        ("a polar bear", ["polar bear", "bear"]),
        ("her cell phones", ["cell phone", "phone"]),
        ("a white horse", ["horse"]),
        ("a young man in a T-shirt", ["man", "t-shirt", "shirt"]),
        ("It was the Statue of Liberty", ["statue of liberty", "statue", "liberty"]),
        ("the traffic, light and noise", ["traffic", "light", "noise"]),
    ],
)
def test_phrase_tags_include_relevant_constituents(text, expected):
    assert extract_tags(text) == expected


@pytest.mark.parametrize("word", ["train", "bear", "bowl", "sink", "top", "orange", "remote", "can", "watch", "ski"])
def test_single_word_query_and_caption_give_the_same_tag(word):
    assert extract_tags(word) == extract_tags(word.title()) == extract_tags(f"There is a {word} on it.") == [word]


@pytest.mark.parametrize("text", ["", " \n", "sitting", "is", "the of and", "1987", "?!", "x" * 100])
def test_text_without_nouns_has_no_tags(text):
    assert extract_tags(text) == []


def test_link_terms_are_nouns_verbs_and_adjectives_in_order():
    assert extract_stems("The red foxes quickly jumped over it, twice") == extract_stems("red") + extract_stems(
        "fox"
    ) + extract_stems("jump")
    assert extract_stems("men sat") == extract_stems("man sitting")
    assert len(extract_stems("Zorblax in 1987, on page 12")) == 3


def test_offsets_delimit_texts():
    terms = ANALYZER.extract_link_terms(["cat dog cat", "", "the", "dog"])
    assert terms.offsets.tolist() == [0, 3, 3, 3, 4]
    assert terms.ids[0] == terms.ids[2] != terms.ids[1] == terms.ids[3]
    assert terms.ids.dtype == terms.offsets.dtype == np.int64
    assert ANALYZER.extract_link_terms([]).offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de", "Die alte Kirche steht neben dem Rathaus.", "kirche rathaus"),
        ("de", "kirche", "kirche"),
        ("fr", "L’église et les maisons qu'elle domine", "église maisons domine"),
        ("it", "La casa dell'artista", "casa artista"),
        ("es", "El perro y la playa", "perro playa"),
        ("ru", "Кошка и собака на улице", "кошка собака улице"),
        ("tr", "İstanbul'da bir köprü", "istanbul köprü"),
        ("hi", "बिल्ली और कुत्ता", "बिल्ली कुत्ता"),
        ("zh", "一只猫坐在长城的石头上。", "猫 长城 石头"),
        ("en", "北京的天空", "北京 天空"),
        ("ja", "富士山の近くに白い犬とＧＩＭＰの画像があります。", "富士山 犬 gimp 画像"),
        ("ja", "犬が走っている。", "犬"),
        ("ja", "レイヤーダイアログのアイコンサイズと補助線", "レイヤー ダイアログ アイコン サイズ 補助線"),
        ("ja", "パスツールとコーヒーカップ", "パス ツール コーヒー カップ"),
        ("zh", "服务器的软件包和这个包", "服务器 软件包 包"),
        ("ko", "마을 공원에서 고양이를", "마을 공원 고양이"),
        ("th", "แมวและน้ำ", "แมว น้ำ"),
        ("zz", "Foo bar", "foo bar"),
    ],
)
def test_tags_in_other_languages_are_unstemmed(language, text, expected):
    assert extract_tags(text, language) == expected.split()


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("de", "die Häuser", "das Haus"),
        ("fr", "les chevaux", "un cheval"),
        ("ru", "кошками", "кошка"),
        ("ko", "고양이가", "고양이를"),
        ("nb", "bilene", "en bil"),
        ("ja", "白い犬", "白くて犬"),
    ],
)
def test_stems_and_stop_words_follow_the_language(language, first, second):
    assert extract_stems(first, language) == extract_stems(second, language) != []


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.text(st.characters() | st.sampled_from("a'’. -|=猫\ud800")), max_size=4),
    st.sampled_from(["en", "fr", "ja", ""]),
)
def test_terms_are_valid_and_independent_of_batch(texts, language):
    actual = ANALYZER.extract_tag_terms(texts, language)
    assert actual == [extract_tags(text, language) for text in texts]
    assert all(tag.strip() == tag and tag.encode() for text in actual for tag in text)
    assert ANALYZER.extract_link_terms(texts, language).ids.tolist() == [
        i for text in texts for i in extract_stems(text, language)
    ]


@pytest.mark.parametrize("unit", ["a", "a.", "a'", "a@", "1a", "猫", "a-", "www."])
def test_analysis_terminates_on_long_text_without_spaces(unit):
    assert extract_tags(unit * 100_000 + " with a lighthouse")[-1] == "lighthouse"


def test_word_cache_is_bounded():
    cache = WordCache(str.upper, capacity=10)
    assert [cache[f"w{index}"] for index in range(100)] == [f"W{index}" for index in range(100)]
    assert cache["x" * 1000]
    assert len(cache) <= 10
    assert "x" * 1000 not in cache


def test_threads_and_unpickled_copy_give_identical_terms():
    texts = [f"Lighthouses{chr(97 + index % 26)} were standing near {index} ships" for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(extract_stems, texts))
    copy = pickle.loads(pickle.dumps(ANALYZER))
    assert actual == [copy.extract_link_terms([text]).ids.tolist() for text in texts]


def test_subprocess_gives_identical_ids_without_heavy_imports():
    script = """
import sys
from gpulinks.settings import TextSettings
from gpulinks.text.analyzer import Analyzer
analyzer = Analyzer(TextSettings())
analyzer.extract_tag_terms(["a lighthouse"])
print(analyzer.extract_link_terms(["lighthouses"]).ids[0], *{"spacy", "torch", "numba", "icu4py"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == [str(extract_stems("lighthouse")[0])]
