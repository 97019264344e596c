"""`Sheet`: the wanted columns of a user's table, and where each row came from."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Bool, Real, Shaped

from dsirl.data.cells import as_keyword
from dsirl.data.columns import as_numbers, check_present, refuse_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    """Cells that are yet to be checked.

    Attributes:
        columns: The cells, by the names that they were asked for under.
        origin: What a message says before a row's position.
        positions: Each row's number, as a spreadsheet shows it, or its label in a data frame.
        header: The names of all the columns, wanted or not.
        titles: How many rows with content stood above the header.
    """

    columns: dict[str, np.ndarray]
    origin: str
    positions: Shaped[np.ndarray, "rows"]
    header: Sequence[str] = ()
    titles: int = 0

    @classmethod
    def of_frame(cls, frame: "pd.DataFrame", wanted: Iterable[str]) -> Self:
        places = find_columns(frame.columns, wanted, "The data frame")
        columns = {name: frame.iloc[:, place].to_numpy() for name, place in places.items()}
        return cls(columns, "The data frame, row", frame.index.to_numpy())

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def place(self, row: int) -> str:
        return f"{self.origin} {self.positions[row]}"

    def numbers(self, name: str) -> Real[np.ndarray, "rows"]:
        """A column that must have a number in every row."""
        check_present(name, self[name], self.place)
        return as_numbers(name, self[name], self.place)

    def select(self, rows: np.ndarray) -> Self:
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return dataclasses.replace(self, columns=columns, positions=self.positions[rows])

    def with_columns(self, columns: dict[str, np.ndarray]) -> Self:
        return dataclasses.replace(self, columns=self.columns | columns)

    def refuse(self, wrong: Bool[np.ndarray, "rows"], problem: str) -> None:
        refuse_rows(wrong, self.place, lambda _: problem)


def find_columns(
    header: Iterable[object], wanted: Iterable[str], source: str, optional: Collection[str] = ()
) -> dict[str, int]:
    """Where the wanted columns are. Letter case and spacing count only if they tell two columns apart."""
    names, places = list(header), {}
    keywords = list(map(as_keyword, names))
    for name in wanted:
        matches = [place for place, other in enumerate(names) if other == name]
        matches = matches or [place for place, other in enumerate(keywords) if other == as_keyword(name)]
        if len(matches) > 1:
            raise ValueError(f"{source} has {len(matches)} columns named {name!r}. Rename all but one.")
        if matches:
            places[name] = matches[0]
        elif name not in optional:
            shown = [str(it)[:40] for it in names[:30]]
            raise ValueError(
                f"{source} has no column {name!r}; its columns are {shown}. "
                'Rename one, or say which to use, as in action = "choice".'
            )
    return places
