"""Find names that differ from each other by a typing error."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

NUMBER = re.compile(r"-?\d+")
NUMBER_OR_SEPARATOR = re.compile(r"[\d\s_-]+")
# A letter that stands alone, as in `room a` or `goL`, enumerates alternatives as a number does.
ENUMERATOR = re.compile(r"(?<![^\W\d_])[^\W\d_](?![^\W\d_])|(?<=[a-z])[A-Z](?![A-Za-z])")
MIN_STEM_LENGTH = 3
MAX_CODE_ALPHABET_SIZE = 5


def find_similar_names(names: Sequence[str], candidates: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield `(candidate, other)` for each pair of indices into `names` that a typing error could explain.

    Names that differ in a number (`day 1`, `day 2`) or in an enumerating letter are not similar.
    """
    candidate_stems = {index: _get_stem(names[index]) for index in candidates}
    candidate_stems = {
        index: stem for index, stem in candidate_stems.items() if len(stem) >= MIN_STEM_LENGTH - 1
    }
    if not candidate_stems:
        return
    indices_by_stem = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_stem[_get_stem(name)].append(index)
    alphabet_size = len(set("".join(indices_by_stem)))
    if alphabet_size <= MAX_CODE_ALPHABET_SIZE and alphabet_size < len(indices_by_stem):
        return  # Codes such as HHT and HTH are one edit apart by design.

    similar_stems = _match_stems(set(candidate_stems.values()), indices_by_stem)
    indices_by_key = defaultdict(list)
    for stem in set().union(*similar_stems.values()):
        for index in indices_by_stem[stem]:
            indices_by_key[stem, *NUMBER.findall(names[index])].append(index)
    for candidate, stem in candidate_stems.items():
        numbers = NUMBER.findall(names[candidate])
        for other_stem in similar_stems[stem]:
            for other in indices_by_key.get((other_stem, *numbers), ()):
                if other != candidate and not _are_enumerated(names[candidate], names[other]):
                    yield candidate, other


def _get_stem(name: str) -> str:
    return NUMBER_OR_SEPARATOR.sub("", name).casefold()


def _are_enumerated(first: str, second: str) -> bool:
    first_stem, second_stem = (_get_stem(ENUMERATOR.sub("", name)) for name in (first, second))
    return first_stem == second_stem and _get_stem(first) != _get_stem(second)


def _match_stems(queries: set[str], stems: Iterable[str]) -> dict[str, list[str]]:
    """Return the stems within one edit of each query. Such a pair shares a deletion, so this is linear."""
    queries_by_deletion = defaultdict(list)
    for query in queries:
        for deletion in _list_deletions(query):
            queries_by_deletion[deletion].append(query)
    matches: dict[str, list[str]] = {query: [] for query in queries}
    for stem in stems:
        for query in {query for key in _list_deletions(stem) for query in queries_by_deletion.get(key, ())}:
            if max(len(query), len(stem)) >= MIN_STEM_LENGTH and is_within_one_edit(query, stem):
                matches[query].append(stem)
    return matches


def _list_deletions(text: str) -> set[str]:
    """Return `text` and each string that lacks one of its characters."""
    return {text[:index] + text[index + 1 :] for index in range(len(text) + 1)}


def is_within_one_edit(first: str, second: str) -> bool:
    """Return whether at most one insertion, deletion, substitution or adjacent swap separates the strings."""
    shorter, longer = sorted((first, second), key=len)
    start = next((index for index, char in enumerate(shorter) if char != longer[index]), len(shorter))
    shorter, longer = shorter[start:], longer[start:]
    if len(shorter) < len(longer):
        return shorter == longer[1:]
    return shorter[1:] == longer[1:] or (shorter[:2] == longer[1::-1] and shorter[2:] == longer[2:])
