"""Per-language word classification and stemming, cached by word."""

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import Stemmer
from numpy.typing import NDArray

from gpulinks.text import lexicon
from gpulinks.text.debris import is_debris
from gpulinks.text.lexicon import STOP_CLASSES, Word, WordClass, WordSequence
from gpulinks.text.tokens import MAX_WORD_LENGTH, UNSPACED_SCRIPT, lowercase_token, tokenize_text
from gpulinks_kernels.fork import create_lock

Value = TypeVar("Value")

TERM_BYTES = 8
_NEVER_NOUN = STOP_CLASSES + WordClass.VERB + WordClass.PARTICIPLE + WordClass.ADJECTIVE
_NO_TERM = STOP_CLASSES + WordClass.RARELY_NOUN
_MAX_ACRONYM_LENGTH = 3
_MIN_NUMBER_LENGTH = 3
"""Years and similar numbers link a caption to its paragraph; shorter numbers are too frequent to be informative."""
_NUMBER = re.compile(r"\d+(?:s|st|nd|rd|th|x\d+)?|(?:\D*\d){5}.*")
"""Also matches "1920s", "4th", "640x480" and serial numbers, but not "3D" or "M31"."""
_SNOWBALL_CODES = {"nb": "no", "nn": "no", "hr": "sr", "bs": "sr", "ms": "id"}
_HIRAGANA = "".join(map(chr, range(0x3041, 0x30A0)))
_PARTICLES = "のがをにはでともへやかだな"
_KOREAN_PARTICLE = re.compile("(?<=..)(?:에서|에게|으로|에)?[은는을를]?$")


class WordCache(dict[str, Value]):
    """Memoizes a function of one word. A hit is a plain dictionary lookup, several times faster than `lru_cache`."""

    def __init__(self, compute: Callable[[str], Value], capacity: int) -> None:
        self._compute = compute
        self._capacity = capacity

    def __missing__(self, key: str) -> Value:
        value = self._compute(key)
        if len(key) <= MAX_WORD_LENGTH:
            if len(self) >= self._capacity:
                # Frequent words are cached again within a page or two, so an eviction policy would not help.
                self.clear()
            self[key] = value
        return value


def _split_chunks(texts: Sequence[str]) -> tuple[list[str], pa.Array, NDArray[np.int32]]:
    """Split `texts` at whitespace. Return the distinct chunks, each chunk's index in them, and each text's offset.

    Only the distinct chunks, which are far fewer, are then looked up in Python.
    """
    chunks = pc.ascii_split_whitespace(pa.array([text.encode(errors="replace") for text in texts], pa.large_string()))
    encoded = chunks.flatten().dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices, chunks.offsets.to_numpy()


class Vocabulary:
    """The vocabulary of a language without a lexicon: every word except the stop words is a noun."""

    def __init__(self, language: str, capacity: int = 30_000) -> None:
        """The default cache `capacity` is small, since each worker may process many languages of a crawl."""
        self._stop_words = lexicon.get_stop_words(language)
        # Pages in these scripts often declare the wrong language. Chinese stop words can be Japanese nouns.
        self._unspaced_languages = ("ja",) if language == "ja" else ("zh", "ja", "th")
        self._capitalizes_nouns = language in ("de", "lb")
        try:
            self._stem = Stemmer.Stemmer(_SNOWBALL_CODES.get(language, language), 0).stemWord
        except (KeyError, UnicodeError):
            self._stem = str
        self._stemmer_lock = create_lock()
        self.get_word = WordCache(self._analyze_token, capacity).__getitem__
        # Keyed by the chunks from `str.split`, which is several times faster than a regular expression.
        self._get_chunk_words = WordCache(self._analyze_chunk, capacity).__getitem__
        self._get_chunk_terms = WordCache(self._join_terms, capacity).__getitem__

    def analyze_text(self, text: str) -> list[Word]:
        return list(chain.from_iterable(map(self._get_chunk_words, text.split())))

    def analyze_texts(self, texts: Sequence[str]) -> WordSequence:
        distinct_chunks, chunk_indexes, chunk_offsets = _split_chunks(texts)
        chunk_words = list(map(self._get_chunk_words, distinct_chunks))
        word_counts = np.fromiter(map(len, chunk_words), np.int64, len(chunk_words))
        indexes = chunk_indexes.to_numpy()
        token_counts = word_counts[indexes]
        token_offsets = np.append(0, token_counts.cumsum())
        shifts = word_counts.cumsum()[indexes] - token_offsets[1:]
        word_indexes = np.arange(token_offsets[-1]) + shifts.repeat(token_counts)
        return WordSequence(list(chain.from_iterable(chunk_words)), word_indexes, token_offsets[chunk_offsets])

    def encode_texts(self, texts: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the term ids, int64 [terms], and each text's offset, int64 [texts + 1]."""
        distinct_chunks, chunk_indexes, chunk_offsets = _split_chunks(texts)
        distinct_terms = list(map(self._get_chunk_terms, distinct_chunks))
        _, starts, terms = pa.array(distinct_terms, pa.large_binary()).take(chunk_indexes).buffers()
        offsets = np.frombuffer(starts, np.int64)[chunk_offsets] // TERM_BYTES
        return np.frombuffer(terms, "<i8", offsets[-1]).copy(), offsets

    def hash_stem(self, base: str) -> bytes:
        with self._stemmer_lock:
            return blake2b(self._stem(base).encode(), digest_size=TERM_BYTES).digest()

    def _join_terms(self, chunk: str) -> bytes:
        return b"".join([word.term for word in self._get_chunk_words(chunk)])

    def _analyze_chunk(self, chunk: str) -> tuple[Word, ...]:
        return tuple(map(self.get_word, tokenize_text(chunk)))

    def _analyze_token(self, token: str) -> Word:
        if not token[0].isalnum() or len(token) > MAX_WORD_LENGTH:
            return Word(WordClass.BREAK, "")
        if "'" in token:
            return self._analyze_contraction(token)
        text = lowercase_token(token).replace(".", "")
        if not text.isalpha() and _NUMBER.fullmatch(text):
            return Word(WordClass.NUMBER, text, term=self.hash_stem(text) if len(text) >= _MIN_NUMBER_LENGTH else b"")
        word_class, noun, base = (
            self._classify_unspaced(text) if UNSPACED_SCRIPT.match(text) else self._classify_word(token, text)
        )
        return Word(
            WordClass.DEBRIS if word_class not in _NEVER_NOUN and is_debris(token, text) else word_class,
            text,
            "" if word_class in _NEVER_NOUN else noun,
            b"" if word_class in _NO_TERM else self.hash_stem(base),
        )

    def _analyze_contraction(self, token: str) -> Word:
        """Return the content word of a contraction: "l'église", "Ankara'da", "O'Neill"."""
        head, _, tail = token.partition("'")
        if lowercase_token(head) in self._stop_words or (len(head) == 1 and head.islower()):
            return self.get_word(tail)
        if len(head) > len(tail):
            return self.get_word(head)
        return Word(
            WordClass.NOUN, lowercase_token(token), lowercase_token(token), self.hash_stem(lowercase_token(token))
        )

    def _classify_word(self, token: str, text: str) -> tuple[str, str, str]:
        if text in self._stop_words or len(text) == 1:
            return WordClass.OTHER, text, text
        if self._capitalizes_nouns and token.islower():
            return WordClass.UNCERTAIN, text, text
        noun = _KOREAN_PARTICLE.sub("", text)
        # Many nouns also end in these particles, so strip them only from the stem.
        return WordClass.NOUN, noun, noun[0] + noun[1:].rstrip("이가의와과도로")

    def _classify_unspaced(self, text: str) -> tuple[str, str, str]:
        # Japanese writes particles, and the endings of verbs and adjectives, in hiragana.
        stem = text.rstrip(_HIRAGANA)
        if not stem and text[0] not in _PARTICLES:
            return WordClass.ENDING, text, text
        if not stem or text in lexicon.get_stop_words(*self._unspaced_languages):
            return WordClass.OTHER, text, text
        return (
            (WordClass.UNCERTAIN if stem != text else WordClass.CHARACTER if len(text) == 1 else WordClass.NOUN),
            text,
            stem,
        )


class EnglishVocabulary(Vocabulary):
    def __init__(self) -> None:
        super().__init__("en", capacity=150_000)
        self._forms = lexicon.load_table("english_forms")

    def _analyze_token(self, token: str) -> Word:
        word = super()._analyze_token(token)
        word.followers = lexicon.get_phrase_followers(word.text)
        return word

    def _analyze_contraction(self, token: str) -> Word:
        head, _, tail = token.rpartition("'")
        if tail in ("t", "T"):
            return Word(WordClass.SUBJECT, lowercase_token(token))
        if tail.lower() not in ("s", "re", "ve", "ll", "d", "m"):
            return super()._analyze_contraction(token)
        word = self.get_word(head)
        if word.word_class == WordClass.SUBJECT and tail not in ("ll", "d") and word.text != "let":
            return Word(WordClass.AUXILIARY, lowercase_token(token))
        return Word(WordClass.POSSESSIVE, word.text, word.noun or word.text, word.term) if word.term else word

    def _classify_word(self, token: str, text: str) -> tuple[str, str, str]:
        if token.replace(".", "") == "US":
            return WordClass.NOUN, "united states", text
        # Adjacent inline elements join a word and its quantity or footnote number: "flour85".
        if text[-1].isdigit() and len(prefix := text.rstrip("0123456789")) > 2 and token[1:].islower():
            text = prefix if len(prefix) > _MAX_ACRONYM_LENGTH or lexicon.is_english(prefix) else text
        word_class, noun, base = lexicon.look_up_word(text, self._forms)
        is_base_verb = word_class == WordClass.VERB and not text.endswith(("s", "ed"))
        if token.istitle() and (is_base_verb or word_class in (WordClass.MOSTLY_ADJECTIVE, WordClass.RARELY_NOUN)):
            return WordClass.MAYBE_NAME, noun, base
        return word_class, noun, base
