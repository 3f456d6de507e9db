"""Convert text to terms: hashed stems for linking, and noun lemmas for tags."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, chain, islice

import numpy as np
from numpy.typing import NDArray

from gpulinks.errors import MissingDependencyError, SettingsError
from gpulinks.settings import TextSettings
from gpulinks.text import nouns
from gpulinks.text.lexicon import Word, WordClass, WordSequence
from gpulinks.text.tokens import normalize_text
from gpulinks.text.vocabulary import EnglishVocabulary, Vocabulary
from gpulinks_kernels.fork import create_lock

_NOUN_TAGS = frozenset({"NOUN", "PROPN"})
_CONTENT_TAGS = _NOUN_TAGS | {"VERB", "ADJ"}
_NEVER_TAGS = (WordClass.NUMBER, WordClass.DEBRIS)
_SPACY_CHUNK = re.compile(r"\S.{0,20000}\S{0,100}", re.DOTALL)
"""Splits long texts: spaCy has a length limit, and its memory use grows with the text length."""
_LEXICON_HINT = "or use the built-in tagger: --set text.tagger=lexicon"


@dataclass(frozen=True, slots=True)
class Terms:
    ids: NDArray[np.int64]
    """int64 [terms]: stem hashes in text order, with duplicates. They are identical across processes."""
    offsets: NDArray[np.int64]
    """int64 [texts + 1]: the terms of text i are `ids[offsets[i] : offsets[i + 1]]`."""

    @classmethod
    def from_parts(cls, parts: Sequence["Terms"]) -> "Terms":
        """Concatenate the texts of `parts`."""
        ids = np.concatenate([np.empty(0, np.int64), *(part.ids for part in parts)])
        return cls(ids, np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])))

    def select_texts(self, mask: NDArray[np.bool_]) -> "Terms":
        """Return the terms of the texts where `mask`, bool [texts], is True."""
        lengths = np.diff(self.offsets)
        return self if mask.all() else Terms(self.ids[mask.repeat(lengths)], np.append(0, lengths[mask].cumsum()))


class SpacyTagger:
    """Part-of-speech tagging with a statistical spaCy model."""

    def __init__(self, name: str) -> None:
        try:
            import spacy
        except ImportError as error:
            raise MissingDependencyError(
                f"text.tagger={name} needs spaCy. Run `pip install spacy` and `python -m spacy download {name}`, "
                f"{_LEXICON_HINT}"
            ) from error
        try:
            self._nlp = spacy.load(name, exclude=["parser", "senter", "ner", "lemmatizer"])
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise MissingDependencyError(
                f"text.tagger={name} is neither an installed spaCy model nor a model directory. "
                f"Run `python -m spacy download {name}`, {_LEXICON_HINT}"
            ) from error
        if not {"tagger", "morphologizer"} & set(self._nlp.pipe_names):
            raise SettingsError(
                f"text.tagger={name} has no part-of-speech tagger. Specify another model, {_LEXICON_HINT}"
            )
        self.language = self._nlp.lang
        self._lock = create_lock()

    def tag_texts(self, texts: Sequence[str], vocabulary: Vocabulary) -> Iterator[list[Word]]:
        """Yield each text's words. Nouns have the class NOUN; only nouns, verbs and adjectives have a `term`."""
        chunks = [_SPACY_CHUNK.findall(normalize_text(text)) for text in texts]
        documents = self._nlp.pipe(chain.from_iterable(chunks), batch_size=64)
        for text_chunks in chunks:
            with self._lock:
                tokens = [
                    (token.text, token.pos_) for document in islice(documents, len(text_chunks)) for token in document
                ]
            yield [
                _apply_pos_tag(word, tag, vocabulary)
                for token, tag in tokens
                for word in vocabulary.analyze_text(token)
            ]


def _apply_pos_tag(word: Word, part_of_speech: str, vocabulary: Vocabulary) -> Word:
    if part_of_speech in _NOUN_TAGS and (word.term or word.noun) and word.word_class not in _NEVER_TAGS:
        noun = word.noun or word.text
        return Word(WordClass.NOUN, word.text, noun, word.term or vocabulary.hash_stem(noun), word.followers)
    if part_of_speech in _CONTENT_TAGS:
        return replace(word, word_class=WordClass.VERB if word.word_class == WordClass.NOUN else word.word_class)
    return replace(word, word_class=WordClass.OTHER, term=b"")


class Analyzer:
    """Uses the spaCy model `settings.tagger`, if any, for texts in its language, and the lexicon for the others."""

    def __init__(self, settings: TextSettings) -> None:
        self.settings = settings
        self._tagger = None if settings.tagger == "lexicon" else _load_spacy_tagger(settings.tagger)

    def __reduce__(self) -> tuple[type["Analyzer"], tuple[TextSettings]]:
        return Analyzer, (self.settings,)

    def extract_link_terms(self, texts: Sequence[str], language: str = "en") -> Terms:
        """Return the hashed stems of each text's nouns, verbs and adjectives."""
        vocabulary = _get_vocabulary(language)
        if self._tagger and self._tagger.language == language:
            return _pack_terms(
                b"".join([word.term for word in words]) for words in self._tagger.tag_texts(texts, vocabulary)
            )
        return Terms(*vocabulary.encode_texts(texts))

    def extract_tag_terms(self, texts: Sequence[str], language: str = "en") -> list[list[str]]:
        """Return the lowercase lemmas of each text's nouns and phrases, in text order, with duplicates."""
        vocabulary = _get_vocabulary(language)
        if self._tagger and self._tagger.language == language:
            sequence = WordSequence.from_lists(list(self._tagger.tag_texts(texts, vocabulary)))
            return nouns.extract_tags(sequence, sequence.classes == ord(WordClass.NOUN))
        sequence = vocabulary.analyze_texts(texts)
        return nouns.extract_tags(sequence, nouns.mark_nouns(sequence))


# Both caches are per process, so an Analyzer that is unpickled for each task does not reload them.
@lru_cache(maxsize=1)
def _load_spacy_tagger(name: str) -> SpacyTagger:
    return SpacyTagger(name)


@lru_cache(maxsize=16)
def _get_vocabulary(language: str) -> Vocabulary:
    return EnglishVocabulary() if language == "en" else Vocabulary(language)


def _pack_terms(texts: Iterable[bytes]) -> Terms:
    packed = list(texts)
    ids = np.frombuffer(bytearray().join(packed), "<i8")
    return Terms(ids, np.fromiter(accumulate(map(len, packed), initial=0), np.int64) // ids.itemsize)
