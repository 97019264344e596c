"""`Section`: one table of a TOML file, whose errors name the file, the key and the mend."""

import contextlib
import math
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

from dsirl.data.cells import as_keyword, choose_from
from dsirl.data.files import read_text
from dsirl.inputs import expand_path, register_input

MAX_BYTES = 10**7
REQUIRED: Any = object()
KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list in [ ]",
    dict: "a table in { }",
}


class Section:
    def __init__(self, file: Path, entries: dict[str, Any], prefix: str = "") -> None:
        self.file, self.entries, self.prefix = file, entries, prefix

    @classmethod
    def read(cls, file: Path) -> Self:
        register_input(file)
        try:
            return cls(file, tomllib.loads(read_text(file, MAX_BYTES)))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ValueError(
                f"{file} is not valid TOML: {error}. Write key = value, with plain spaces, text in straight "
                "quotes, decimal points, and / in paths."
            ) from error

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def where(self, key: str = "") -> str:
        path = (self.prefix + key).rstrip(".")
        return f"{self.file}, {path}" if path else str(self.file)

    def fail(self, key: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.where(key)} {problem}")

    @contextlib.contextmanager
    def blamed(self, key: str = "") -> Iterator[None]:
        """Puts the key before the library's own errors."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.where(key)}: {error}") from error

    def allow(self, *keys: str) -> Self:
        """A misspelt key must not pass for one that was left out."""
        for key in self:
            if key not in keys:
                self.fail(key, f"is not a key that belongs here. {choose_from(key, keys, most=20)}")
        return self

    def get(self, key: str, *kinds: type, default: Any = REQUIRED) -> Any:
        """The value, which must be of one of the kinds. A whole number will do for a float."""
        wanted = " or ".join(KINDS[kind] for kind in kinds)
        if key not in self:
            return default if default is not REQUIRED else self.fail(key, f"is missing. Give it {wanted}.")
        value = self.entries[key]
        if type(value) is int and float in kinds and abs(value) < 1e300:
            value = float(value)
        if type(value) not in kinds or (type(value) is float and math.isnan(value)):
            self.fail(key, f"is {value!r:.60}, but must be {wanted}.")
        return value

    def section(self, key: str, *, default: Any = REQUIRED) -> Self:
        if key not in self and default is REQUIRED:
            self.fail(
                key, f"is missing. Add [{self.prefix}{key}], as in the example that `dsirl init` writes."
            )
        return type(self)(self.file, self.get(key, dict, default=default), f"{self.prefix}{key}.")

    def word(self, key: str, words: Collection[str], *, default: Any = REQUIRED) -> Any:
        """One of the words, in any letter case."""
        if key not in self and default is not REQUIRED:
            return default
        if key not in self:
            self.fail(key, f"is missing. {choose_from('', words)}")
        return self.match(key, self.get(key, str), words)

    def match(self, key: str, text: str, words: Collection[str]) -> str:
        found = [word for word in words if as_keyword(word) == as_keyword(text)]
        return (
            found[0]
            if found
            else self.fail(key, f"is {text!r}, which is not known. {choose_from(text, words)}")
        )

    def cells(self, key: str) -> list[Any]:
        """One name or number, or a list of them."""
        value = self.get(key, str, int, float, bool, list)
        cells = value if isinstance(value, list) else [self.entries[key]]
        if not cells or not all(isinstance(cell, str | int | float) for cell in cells):
            self.fail(key, "must list at least one name or number, and nothing else.")
        return cells

    def path(self, key: str) -> Path:
        """From the problem file's folder."""
        path = self.file.parent / expand_path(self.get(key, str))
        register_input(path)
        return path

    def named_files(self) -> Iterator[Path]:
        for key in self:
            if isinstance(self.entries[key], dict):
                yield from self.section(key).named_files()
            elif key in ("file", "map_file", "features") and isinstance(self.entries[key], str):
                yield self.path(key)
