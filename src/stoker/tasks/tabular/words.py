"""Free text as the words, pairs of words and pieces of words that it has, in any script."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.io.tables.cells import Cells

MOST_TERMS = 4096  # each is an input of the model
_MOST_SLOTS = 256  # terms that one text keeps
_MOST_TEXTS = 20_000  # that the terms are chosen on
_MOST_CHARACTERS = 5000  # of each text
_FEWEST_TEXTS = 3  # that have a term


@dataclass(frozen=True)
class Text:
    """A row is the codes of its terms, counted from 1, and then zeros."""

    name: str
    terms: list[str]  # the commonest first
    weights: list[float]  # of each term: the rarer, the more it says
    slots: int
    length: float  # of a row's weights as a vector, where a category's is 1

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        """The target plays no part, so the choice of terms cannot flatter a score."""
        texts, places = _distinct_words(cells)
        repeats = np.bincount(places + 1, minlength=len(texts) + 1)[1:]
        step = -(-len(texts) // _MOST_TEXTS) or 1
        pieces = cache(_pieces)
        found = [{*_pairs(words), *chain(*map(pieces, words))} for words in texts[::step]]
        counts, company = Counter[str](), defaultdict[str, int](int)
        marks = np.random.default_rng(0).integers(2**62, size=len(found)).tolist()
        for terms, rows, mark in zip(found, repeats[::step].tolist(), marks, strict=True):
            for term in terms:
                counts[term] += rows
                company[term] += mark
        # Of terms that always come together, as the pieces of one word may, one says it all:
        # the whole word, between its two spaces, if that is among them.
        total, chosen = int(repeats[::step].sum()), dict[int, str]()
        for term in sorted(
            counts, key=lambda term: (-counts[term], abs(term.count(" ") - 2), term)
        ):
            if counts[term] < _FEWEST_TEXTS or len(chosen) == min(MOST_TERMS, len(cells) // 2):
                break
            if counts[term] < total or total < len(cells) // step:
                chosen.setdefault(company[term], term)
        terms = {*chosen.values()}
        weights = [round(1 + math.log(total / counts[term]), 3) for term in chosen.values()]
        longest = max((len(each & terms) for each in found), default=0)
        # With few rows, loud words would be learned by heart before the other columns are heard.
        length = round(min(max(math.sqrt(len(cells) / 200), 1.5), 4), 1)
        return cls(cells.name, [*chosen.values()], weights, min(longest + 8, _MOST_SLOTS), length)

    @property
    def cardinality(self) -> int:
        return len(self.terms) + 1

    def encode(self, cells: Cells, remarks: NDArray[np.object_] | None = None) -> NDArray[np.int16]:
        """(rows, slots). A text with more terms keeps the rarest. It adds to the `remarks`."""
        texts, places = _distinct_words(cells)
        known = self._codes.get
        of_word = cache(lambda word: [*filter(None, map(known, _pieces(word)))])
        codes = np.zeros((len(texts) + 1, self.slots), np.int16)
        for row, words in zip(codes, texts, strict=False):
            own = {*filter(None, map(known, _pairs(words))), *chain(*map(of_word, words))}
            row[: len(own)] = sorted(own, reverse=True)[: self.slots]
        if remarks is not None:
            is_new = (codes[places, 0] == 0) & (places >= 0)
            remarks[is_new] += f"{self.name}: the model has learned none of its words; "
        return codes[places]

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {term: code for code, term in enumerate(self.terms, 1)}


def are_phrases(texts: Sequence[str]) -> bool:
    """Whether these are made of words, as sentences and names are, and not codes or addresses."""

    def length(text: str) -> float:
        words = sum(any(map(str.isalpha, word)) for word in text.split())
        return max(words, sum(map(_is_unspaced, text)) / 2)

    return bool(texts) and float(np.mean([min(length(text), 4) for text in texts])) >= 1.8


def _distinct_words(cells: Cells) -> tuple[list[list[str]], NDArray[np.int32]]:
    """The words of each distinct text, and each cell's place among those, or -1."""
    distinct = cells.text(gap_words=False).dictionary_encode()
    plain = [
        unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold().replace("’", "'")
        for text in distinct.dictionary.to_pylist()
    ]
    # A sign or an emoji is a word. Python's \w would cut Hindi and Thai at their vowels.
    spaced = pc.replace_substring_regex(pa.array(plain, pa.string()), r"[^\pL\pM\pN\s]", r" \0 ")
    return [text.split() for text in spaced.to_pylist()], distinct.indices.fill_null(-1).to_numpy()


def _pairs(words: list[str]) -> Iterator[str]:
    return (f" {first} {second} " for first, second in pairwise(words))


def _pieces(word: str) -> list[str]:
    """The word between spaces, and runs of its letters, which find its other forms and typos.

    Chinese and Japanese put no spaces between words, which are one or two signs long.
    """
    spaced = f" {word} "
    sizes = (1, 2) if any(map(_is_unspaced, word)) else ()
    runs = (spaced[n : n + size] for size in (*sizes, 4) for n in range(len(spaced) - size + 1))
    return [spaced, *(run for run in runs if run != " ")]


def _is_unspaced(sign: str) -> bool:
    """Thai and its neighbours, and all from the Chinese radicals on."""
    return sign.isalpha() and (sign >= "\u2e80" or "\u0e00" <= sign <= "\u17ff")
