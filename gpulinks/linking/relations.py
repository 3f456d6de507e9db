"""The binary features of an image and a nearby paragraph: the parser's `Relation` flags, and cues in the text."""

import re
import string

from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, count_words
from gpulinks.pages.page import NEIGHBORS_PER_SIDE, PageImage, Relation
from gpulinks.pages.prose import is_sentence

NEIGHBOR_COUNT = 2 * NEIGHBORS_PER_SIDE


class Cue:
    """Bit flags that continue those of `Relation`."""

    SHORT = 1 << 21
    FRAGMENT = 1 << 22
    """Short, and without sentence punctuation."""
    LEAD_IN = 1 << 23
    """Ends with a colon, above the image, with at most code or a list between them."""
    INTRODUCES_OTHER = 1 << 24
    """Ends with a colon, below the image."""
    POINTS_TO_IMAGE = 1 << 25
    """Says "below" above the image, or "above" below it."""
    POINTS_AWAY = 1 << 26
    MENTIONS_IMAGE = 1 << 27
    """Has a word such as "screenshot" or "shows" at the end that faces the image."""
    ONLY_CONTIGUOUS = 1 << 28
    """The image's only neighbor that is not `SEPARATED`."""


RELATION_FEATURES = {
    name.lower(): flag
    for flags in (Relation, Cue)
    for name, flag in vars(flags).items()
    if name.isupper() and flag != Relation.AFTER
}
"""The flags that have one weight each. The weight of `Relation.AFTER` depends on the layout type."""
BLOCKED = Relation.SECOND | Relation.THIRD | Relation.PAST_HEADING | Relation.PAST_IMAGE
"""A paragraph with one of these flags is not adjacent to the image."""
SEPARATED = BLOCKED | Relation.PAST_SHORT | Relation.PAST_LABEL | Relation.PAST_CODE | Relation.PAST_LIST | Cue.SHORT
SEPARATED |= Relation.IN_LIST | Relation.IN_NOTE | Relation.OUTSIDE_CONTAINER
"""A paragraph with none of these flags is full-length running text directly next to the image."""
ATTACHED = Relation.SAME_ITEM | Relation.CONTAINS | Cue.LEAD_IN | Cue.POINTS_TO_IMAGE
"""A paragraph with one of these flags is tied to the image by more than adjacency."""

_CUE_LENGTH = 100
"""The characters that are searched for cue words, at the end of the paragraph that faces the image."""
_MAX_SHORT_LENGTH = 400
_CUE_WORDS = (
    "below following follows unten folgende folgenden folgender folgendes nachfolgend dessous suivant suivante "
    "siguiente abajo continuación abaixo seguinte sotto seguente hieronder onderstaande poniżej ниже следующем",
    "above oben obige obigen dessus arriba acima sopra hierboven bovenstaande powyżej выше",
    "figure image picture photo photograph screenshot diagram illustration plot chart graph shows shown illustrates "
    "illustrated pictured depicts looks see abbildung zeigt montre muestra mostra imagen imagem figura",
)
_BELOW, _ABOVE, _IMAGE_WORDS = (frozenset(words.split()) for words in _CUE_WORDS)
_ALL_CUE_WORDS = _BELOW | _ABOVE | _IMAGE_WORDS
_PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_UNSPACED_BELOW = re.compile("下[图圖図]|如下|以下の|次の|아래|ด้านล่าง")
_UNSPACED_ABOVE = re.compile("上[图圖図]|上記|ด้านบน")


def list_neighbors(paragraphs: list[str], image: PageImage) -> list[tuple[int, int]]:
    """Return `NEIGHBOR_COUNT` pairs of a paragraph index and its flags, padded with (-1, 0)."""
    neighbors = derive_neighbors(len(paragraphs), image) if image.neighbors is None else image.neighbors
    pairs = [(index, flags | _find_cues(paragraphs[index], flags)) for index, flags in neighbors[:NEIGHBOR_COUNT]]
    contiguous = [slot for slot, (_, flags) in enumerate(pairs) if not flags & SEPARATED]
    if len(contiguous) == 1:
        index, flags = pairs[contiguous[0]]
        pairs[contiguous[0]] = index, flags | Cue.ONLY_CONTIGUOUS
    return pairs + [(-1, 0)] * (NEIGHBOR_COUNT - len(pairs))


def derive_neighbors(paragraph_count: int, image: PageImage) -> list[tuple[int, int]]:
    """Return the neighbors that `image.position` implies, for an image without a DOM or outside the main text."""
    position = min(image.position, paragraph_count)
    is_open_before = position > 0 and not image.heading_before
    is_open_after = position < paragraph_count and not image.heading_after
    before = Relation.PAST_HEADING * image.heading_before | Relation.PAST_LABEL * (image.words_before > 0)
    after = Relation.PAST_HEADING * image.heading_after | Relation.PAST_LABEL * (image.words_after > 0) | Relation.AFTER
    before |= Relation.ONLY_SIDE * (is_open_before > is_open_after)
    after |= Relation.ONLY_SIDE * (is_open_after > is_open_before)
    return [
        (index, side | rank | Relation.CONTAINS * (index == image.inside))
        for side, indexes in ((before, range(position - 1, -1, -1)), (after, range(position, paragraph_count)))
        for index, rank in zip(indexes, (0, Relation.SECOND, Relation.THIRD), strict=False)
    ]


def _find_cues(text: str, flags: int) -> int:
    cues = 0
    if (
        len(text) < _MAX_SHORT_LENGTH
        and text.count(" ") < MIN_PARAGRAPH_WORDS
        and count_words(text) < MIN_PARAGRAPH_WORDS
    ):
        cues = Cue.SHORT if is_sentence(text) else Cue.SHORT | Cue.FRAGMENT
    if flags & BLOCKED:
        return cues
    is_after = flags & Relation.AFTER
    if text.endswith((":", "：")):
        cues |= Cue.INTRODUCES_OTHER if is_after else 0 if flags & Relation.PAST_SHORT else Cue.LEAD_IN
    facing_text = text[:_CUE_LENGTH] if is_after else text[-_CUE_LENGTH:]
    # `bytes.translate` is several times faster than a regular expression.
    spaced_text = facing_text.lower().encode(errors="replace").translate(_PUNCTUATION_TO_SPACE).decode()
    words = _ALL_CUE_WORDS.intersection(spaced_text.split())
    if not words and facing_text.isascii():
        return cues
    says_below, says_above = not _BELOW.isdisjoint(words), not _ABOVE.isdisjoint(words)
    if not facing_text.isascii():
        says_below |= bool(_UNSPACED_BELOW.search(facing_text))
        says_above |= bool(_UNSPACED_ABOVE.search(facing_text))
    if says_above if is_after else says_below:
        cues |= Cue.POINTS_TO_IMAGE
    elif says_below if is_after else says_above:
        return cues | Cue.POINTS_AWAY
    return cues if _IMAGE_WORDS.isdisjoint(words) else cues | Cue.MENTIONS_IMAGE
