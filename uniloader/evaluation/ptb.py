"""Penn Treebank tokenisation of captions, as the COCO benchmark applies it before scoring."""

import re
from xml.sax.saxutils import unescape

_SPELLINGS = str.maketrans(
    {"’": "'", "‘": "`", "“": '"', "”": '"', "«": '"', "»": '"', "–": " -- ", "—": " -- ", "…": "..."}
)
# The benchmark means to drop brackets, but it compares in upper case, so they stay as tokens.
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_PUNCTUATION = re.compile(r"""["'`.?!,:;]|-+|\.+""")
_ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|jr|sr|st|ste|mt|ft|ave|blvd|rd|inc|co|corp|ltd|bros|dept|univ|etc|vs|sq|"
    "jan|feb|apr|aug|sept|oct|nov|dec|gen|gov|sgt|capt|lt|col|rev"
)
_SENTENCE_STARTS = "A|An|As|At|But|He|Her|Here|In|It|Many|One|She|Some|That|The|Their|Then|There|They|This"
_ALNUM = r"[^\W_]"
_LETTER = r"[^\W\d_]"
_PART = rf"(?:[dol]'(?={_ALNUM}{{2}}))?{_ALNUM}+"
_CLITIC = rf"(?:n't|'(?:s|m|d|re|ve|ll))(?!{_LETTER})"

# Case matters to a few of these. As in any lexer, the longest match wins.
_TOKENS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_PART}(?:[-_]{_PART})*",  # t-shirt, o'clock
        r"[a-z0-9][a-z0-9.,]*(?:-[a-z0-9]+)+",  # 2.5-inch
        r"[a-z0-9]+(?:-[a-z]+){0,2}(?:/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",  # black/white
        rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)+",  # example.com
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",  # 1,000 and 10:30
        rf"(?:[a-z](?:\.[a-z])+|{_ABBREVIATIONS})\.",
        rf"[a-z]\.(?!$|\s+(?-i:{_SENTENCE_STARTS})\s)",  # an initial, unless a sentence ends there
        r"(?:no|fig)\.(?=\s?\d)",
        r"(?-i:[A-Z]+(?:[&+][A-Z]+)+)",  # AT&T
        rf"{_CLITIC}|'n'|'n(?!\S)|'em\b|'till?\b|'cause\b|'[2-9]0s|'\d\d(?!\S)",
        rf"{_LETTER}+[aeiouy]'(?-i:[aeiouA-Z]){_LETTER}*",  # ma'am
        rf"#{_LETTER}+|@[a-z_]\w*",
        r"[?!]+|\.{3,}|-+|\*+|#+|_+|\S",
    )
]
_SPLITS = re.compile(
    rf"(?<=[a-z])(?=n't(?!{_LETTER}))|(?<=\bcan)(?=not\b)|(?<=\bgon|\bwan)(?=na\b)|(?<=\bgot)(?=ta\b)"
    rf"|(?<=\bgim|\blem)(?=me\b)|(?<={_LETTER})(?='(?:s|m|d|re|ve|ll)(?!{_LETTER}))",
    re.IGNORECASE,
)
_PLAIN_WORD = re.compile(r"\s*([A-Za-z]+)(?!\S)")


def tokenize(text: str) -> list[str]:
    """Return the lower-case tokens of `text`, with clitics split off and punctuation dropped."""
    text = _SPLITS.sub(" ", unescape(text).translate(_SPELLINGS)).strip()
    tokens, position = [], 0
    while position < len(text):
        if plain := _PLAIN_WORD.match(text, position):
            token, position = plain[1], plain.end()
        elif text[position].isspace():
            position += 1
            continue
        else:
            token = max((m[0] for pattern in _TOKENS if (m := pattern.match(text, position))), key=len)
            position += len(token)
        if not _PUNCTUATION.fullmatch(token):
            tokens.append(_BRACKETS.get(token) or token.lower())
    return tokens
