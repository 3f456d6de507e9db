"""spaCy's stop lists, with common nouns removed."""

import runpy
from importlib.util import find_spec
from pathlib import Path

from gpulinks.text.tokens import lowercase_token, normalize_text

_COMMON_NOUNS = {
    "en": "amount back bottom call front name part show side top move",
    "de": "morgen uhr zeit",
    "es": "estado estados",
    "fr": "gens stop",
    "it": "casa cima citta città consiglio governo gruppo lavoro luogo ministro mondo paese persone piedi uomo vita",
    "pt": "caminho conselho estado grupo povo sistema área",
    "zh": "人 人们 人民 光 白",
}
_ADDITIONAL_STOP_WORDS = {
    "en": "cannot etc eg ie vs shall ought oh ok okay versus vice amid amidst atop inside outside near underneath "
    "despite unlike like till whilst having seven thirteen fourteen sixteen seventeen eighteen nineteen thirty seventy "
    "eighty ninety thousand million billion theirs http https www com",
    "tr": "bir",
    "zh": "一个 一只 一张 一种 一位 一座 一条 一辆 这个 这是 这些 坐在 位于 中 里 下 内 说 看 图 "
    "個 們 這 這個 這些 與 為 於 對 從 來 會 還 沒有 一個 他們 我們 時 後 將 讓 並 裡 是",
}
_ALIASES = {"no": "nb", "nn": "nb", "bs": "hr"}


def build_stop_lists() -> dict[str, set[str]]:
    spacy = find_spec("spacy")
    if spacy is None or spacy.origin is None:
        raise SystemExit("This script needs spaCy: pip install spacy")
    lists = {}
    for path in Path(spacy.origin).parent.glob("lang/*/stop_words.py"):
        code = path.parent.name
        words = {lowercase_token(normalize_text(word)).strip("'") for word in runpy.run_path(str(path))["STOP_WORDS"]}
        words = {word for word in words if len(word.split()) == 1} | set(_ADDITIONAL_STOP_WORDS.get(code, "").split())
        lists[code] = words - set(_COMMON_NOUNS.get(code, "").split())
    for words in lists.values():
        # Latin-script words in a text of another script are almost always English.
        if 2 * sum(word[0] > "\u0370" for word in words) > len(words):
            words |= lists["en"]
    return lists | {alias: lists[code] for alias, code in _ALIASES.items()}
