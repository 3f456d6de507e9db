import pytest

from gpulinks.pages.parser import read_page

TEXTS = {
    "en": "In the evening the boats come back to the harbour, and it is from this pier that you have the best view.",
    "de": "Am Abend kommen die Boote in den Hafen, und der Kai ist für eine Stunde nicht mit dem Auto zu erreichen.",
    "fr": "Le soir, les bateaux rentrent au port et la jetée est une bonne place pour voir qui arrive avec du poisson.",
    "es": "Por la tarde los barcos vuelven al puerto y el muelle es un buen lugar para ver las gaviotas con calma.",
    "nl": "In de avond komen de boten naar de haven en het is een mooi moment om op de kade te zijn met een vriend.",
    "ru": "Вечером лодки возвращаются в порт, и это лучшее время для того, чтобы смотреть, как чайки кружат над ним.",
    "uk": "Увечері човни повертаються до порту, і це найкращий час для того, щоб дивитися, як чайки летять від моря.",
    "zh": "傍晚时分，渔船陆续回到港口，海鸥在码头上空盘旋，等待着渔民卸下一天的收获。",
    "ja": "夕方になると漁船が次々と港に戻り、かもめたちは桟橋の上を旋回しながら魚を待っています。",
    "ko": "저녁이 되면 어선들이 항구로 돌아오고 갈매기들이 부두 위를 맴돈다.",
    "th": "ในตอนเย็นเรือประมงทยอยกลับเข้าท่าเรือ",
}


def detect_language(prefix, text):
    return read_page(f"{prefix}<p>{text}".encode()).language


@pytest.mark.parametrize("code", TEXTS)
@pytest.mark.parametrize("prefix", ["", "<html lang=en>"])
def test_text_overrides_missing_or_incorrect_declaration(prefix, code):
    assert detect_language(prefix, TEXTS[code]) == code


@pytest.mark.parametrize(
    ("prefix", "code"),
    [
        ("<html lang=pt-BR>", "pt"),
        ("<html xml:lang=NB>", "no"),
        ("<body lang=lv>", "lv"),
        ("<meta http-equiv=Content-Language content='de, en'>", "de"),
        ("<meta property=og:locale content=it_IT>", "it"),
        ("<html lang='{{ locale }}'>", "en"),
    ],
)
def test_declared_language_is_parsed(prefix, code):
    assert detect_language(prefix, "Linux 6.1") == code


def test_partly_translated_page_keeps_declared_language():
    assert detect_language("<html lang=ja>", "<p>".join([TEXTS["en"]] * 8 + [TEXTS["ja"]] * 2)) == "ja"


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (
            "lt",
            "Vakare laivai grįžta į uostą, ir nuo šio molo jie matomi geriausiai, nes čia nėra nei medžių, nei namų.",
        ),
        ("sk", "Večer sa lode vracajú do prístavu a z tohto móla je na ne najlepší výhľad, pretože tu nie sú stromy."),
        ("cs", "Večer se lodě vracejí do přístavu a z tohoto mola je na ně nejlepší výhled, protože tu nejsou stromy."),
        (
            "sl",
            "Zvečer se ladje vrnejo v pristanišče in s tega pomola je najlepši razgled, ker tukaj ni dreves ali hiš.",
        ),
        ("sr", "Увече се бродови враћају у луку, а са овог мола је најбољи поглед, јер овде нема дрвећа."),
    ],
)
@pytest.mark.parametrize("prefix", ["", "<html lang=en>"])
def test_closely_related_languages_are_distinguished(prefix, code, text):
    assert detect_language(prefix, text) == code
