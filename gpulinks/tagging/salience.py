"""Salience: a term's prior quality as a tag, independent of the image. Must not import torch."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpulinks.text import wordnet

# Terms that are not in WordNet are mostly proper names.
_UNKNOWN_WEIGHT = 0.8
# A phrase is more specific than its words.
_PHRASE_WEIGHT = 1.25
_ABSTRACT_WEIGHT = 0.5
_UNINFORMATIVE_WEIGHT = 0.05
# A single Han character is a word fragment as often as a word.
_SINGLE_CHARACTER_WEIGHT = 0.5
# The mean weight at which a term's salience falls to 0.7 of a rare term's. The lower bound of that factor is 0.5.
_FREQUENT_TERM_SCALE = 0.04
# Words for the medium, its source and positions within it, in English and a few other languages.
_MEDIUM_WORDS = """
    photo, photograph, picture, pic, image, img, figure, fig, illustration, caption, credit, courtesy, copyright,
    source, license, licence, modification, stock photo, thumbnail, thumb, file, jpg, jpeg, png, gif, webp, svg, alt,
    untitled, click, view, close up, close-up, closeup, shot, snapshot, panel, inset, left, right, top, bottom, front,
    side, middle, center, centre, background, foreground, flickr, wikimedia, getty, shutterstock, unsplash, foto, bild,
    abbildung, imagen, figura, imagem, immagine, afbeelding, фото, рисунок, изображение, 写真, 画像, 图片, 照片, 图, 図,
    example, screenshot, orig, overview, chapter, upper, lower, bilder, bildes, beispiel, beispiele, übersicht, kapitel,
    abschnitt, exemple, chapitre, ejemplo, exemplo, esempio, capítulo, capitolo, voorbeeld, пример, глава, раздел, 例,
    示例, 例子, 章, 節, 节, 左, 右, 圖, 圖片, 截图, 그림, 사진, 예
"""
# A bilingual text is analyzed in one language, whose stop list omits the other's most frequent words.
_FOREIGN_STOP_WORDS = "das, der, dem, des, ein, eine, für, mit, und, von, les, une, dans, avec, que, una, het, een"
UNINFORMATIVE_TERMS = frozenset(word.strip() for word in f"{_MEDIUM_WORDS}, {_FOREIGN_STOP_WORDS}".split(","))
_UNINFORMATIVE_ARRAY = pa.array(sorted(UNINFORMATIVE_TERMS))


def look_up_concreteness(terms: list[str]) -> NDArray[np.float32]:
    """Return [len(terms)]: WordNet concreteness in [0, 1], or NaN for a term that is not in WordNet."""
    return np.array([wordnet.get_concreteness(term) for term in terms], np.float32)


def compute_salience(
    terms: pa.StringArray, concreteness: np.ndarray | float = np.nan, mean_weights: np.ndarray | float = 0
) -> np.ndarray:
    """Return float32 [len(terms)]: lower for abstract and frequent terms, and near 0 for `UNINFORMATIVE_TERMS`."""
    is_phrase = pc.match_substring(terms, " ").to_numpy(zero_copy_only=False)
    is_uninformative = pc.is_in(terms, _UNINFORMATIVE_ARRAY).to_numpy(zero_copy_only=False)
    is_single_character = pc.utf8_length(terms).to_numpy() == 1
    weights = np.select(
        [is_uninformative, is_phrase, is_single_character],
        [_UNINFORMATIVE_WEIGHT, _PHRASE_WEIGHT, _SINGLE_CHARACTER_WEIGHT],
        np.nan_to_num(_ABSTRACT_WEIGHT + (1 - _ABSTRACT_WEIGHT) * concreteness, nan=_UNKNOWN_WEIGHT),
    )
    return (weights * (1 + np.minimum(mean_weights / _FREQUENT_TERM_SCALE, 3)) ** -0.5).astype(np.float32)
