import pytest

from gpulinks.pages.outline import count_words
from gpulinks.pages.parser import read_page
from tests.support.markup import A, B, C, parse_body


@pytest.mark.parametrize(
    "layout",
    [
        "<p>{}</p><p>{}</p><p>{}</p>",
        "<P>{}<P><FONT SIZE=2>{}<P>{}",
        "<div>{}</div><div><div>{}</div></div>{}",
        "{}<br><br>{}<br>&nbsp;\n<br>{}",
        "<span>{}<br></span><span><br>{}</span><hr>{}",
        "<table><tr><td>{}<td>{}<tr><td><table><tr><td>{}</table></table>",
        "<ul><li>{}<li>{}</ul><blockquote>{}</blockquote>",
        "<div>{}<p>{}</p>{}</div>",
        "<a name=top><p>{}</p><p>{}</p><p>{}</p>",
        "<my-story><my-part><p>{}</p></my-part><p>{}</p></my-story><dl><dd>{}</dl>",
    ],
)
def test_paragraphs_are_split_in_each_layout(layout):
    assert parse_body(layout.format(A, B, C)).paragraphs == [A, B, C]


@pytest.mark.parametrize(
    "markup",
    [
        "<span class='dropcap header-font'>h</span>ar<b>bo</b><a href='x.html'>ur</a>",
        "har&shy;bo<wbr>u&#8203;r",
        "<br>harbour\n\t&nbsp;",
        "har<!-- note -->bo<script>x()</script><style>p{}</style>ur<template>row</template>",
        "harbour<span class='sr-only'> (opens a window)</span><span style='display: none'>spam</span>",
        "<ruby>harbour<rp>(</rp><rt>minato</rt><rp>)</rp></ruby>",
        "harbour<svg><title>icon</title></svg><button>More</button><noscript>Turn on scripts</noscript>",
        "harb\x1bour<img src='dot.png'>",
        "<math><semantics><mi>harbour</mi><annotation>\\harbour</annotation></semantics></math>",
    ],
)
def test_only_visible_text_is_extracted(markup):
    assert parse_body(f"<p>{A.replace('harbour', markup)}</p>").paragraphs == [A]


def test_whitespace_between_tags_separates_words():
    assert parse_body("<p>" + " ".join(f"<i>{word}</i>" for word in A.split())).paragraphs == [A]


def test_a_paragraph_has_more_than_fifteen_words():
    assert parse_body(f"<p>{'a ' * 15}</p><p>{'b ' * 16}</p>").paragraphs == [" ".join("b" * 16)]


def test_headings_code_and_links_are_not_paragraphs():
    assert parse_body(f"<h2>{A}</h2><pre>{A}</pre><p><a href='x'>{A}</a></p><p>{B}</p>").paragraphs == [B]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("港口的渔船", "傍晚时分，渔船陆续回到港口，海鸥在码头上空盘旋，等待着渔民卸下一天的收获。"),
        (
            "港の漁船と猫",
            "夕方になると漁船が次々と港に戻り、かもめたちは桟橋の上を旋回しながら魚が降ろされるのを待っています。",
        ),
        (
            "เรือประมงที่ท่าเรือ",
            "ในตอนเย็นเรือประมงทยอยกลับเข้าท่าเรือ และนกนางนวลบินวนอยู่เหนือสะพานปลาเพื่อรอให้ชาวประมงขนปลาที่จับได้ลงจากเรือ",
        ),
    ],
)
def test_word_count_is_estimated_for_unspaced_scripts(short, long):
    assert 2 <= count_words(short) <= 5
    assert parse_body(f"<p>{short}</p><p>{long}</p>").paragraphs == [long]


FRENCH = "Le héron “naïf” – très patient – attend près du château, où la marée dépose pour 2 € de poisson chaque été."
RUSSIAN = "Вечером рыбацкие лодки одна за другой возвращаются в порт, и чайки кружат над причалом в ожидании улова."
JAPANESE = "夕方になると漁船が次々と港に戻り、かもめたちは桟橋の上を旋回しながら魚が降ろされるのを待っています。"


@pytest.mark.parametrize(
    ("text", "encoding", "meta", "header"),
    [
        (FRENCH, "utf-8", None, None),
        (FRENCH, "cp1252", None, None),
        (FRENCH, "cp1252", "iso-8859-1", None),
        (FRENCH, "utf-8-sig", "iso-8859-1", None),
        (FRENCH, "utf-16", None, None),
        (RUSSIAN, "koi8-r", "utf-8", "text/html; charset=koi8-r"),
        (RUSSIAN, "cp1251", None, None),
        (JAPANESE, "shift_jis", "Shift_JIS", None),
        (JAPANESE, "euc-jp", None, None),
    ],
)
def test_encoding_is_detected(text, encoding, meta, header):
    html = (f"<meta charset={meta}>" if meta else "") + f"<title>T</title><p>{text}</p>"
    page = read_page(html.encode(encoding), content_type=header)
    assert (page.title, page.paragraphs) == ("T", [text])


def test_decoded_text_is_not_decoded_again():
    assert read_page(f"<meta charset=koi8-r><p>{FRENCH}").paragraphs == [FRENCH]


def test_invalid_byte_becomes_one_replacement_character():
    page = read_page(b"<meta charset=utf-8><p>\xff" + A.encode())
    assert page.paragraphs == ["\ufffd" + A]


@pytest.mark.parametrize(
    ("html", "title"),
    [
        ("<title> Boats\n&amp; birds </title><h1>Other</h1>", "Boats & birds"),
        ("<svg><title>icon</title></svg><h1>Boats</h1>", "Boats"),
        ("<title>Frames</title><frameset><frame src=a.html></frameset>", "Frames"),
        ("", None),
    ],
)
def test_title_is_extracted(html, title):
    assert read_page(html.encode()).title == title


@pytest.mark.parametrize("attribute", ["style='white-space: pre-wrap'", "class='p-2 whitespace-pre-line'"])
def test_blank_lines_split_paragraphs_if_whitespace_is_preserved(attribute):
    page = parse_body(f"<div {attribute}><span>{A}\r\n\r\n<img src=a.jpg>\n\n{B}\n\n\n{C}</span></div>")
    assert (page.paragraphs, page.images[0].position) == ([A, B, C], 1)
    assert parse_body(f"<div>{A}\n\n{B}</div>").paragraphs == [f"{A} {B}"]
