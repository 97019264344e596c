"""An environment from the arrays of an .npz file."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dsirl.data.files import check_size
from dsirl.data.spelling import is_within_one_edit
from dsirl.data.vocabulary import Vocabulary
from dsirl.envs.estimated import check_cells
from dsirl.mdp import MDP
from dsirl.problems.sections import Section
from dsirl.problems.world import ROLES, Feature, World, marked, read_names

DYNAMICS = ("transitions", "next_states", "probs", "terminal", "allowed", "initial", "states", "actions")


def read_archive(section: Section, wanted: Collection[str]) -> World:
    path = section.path("file")
    arrays, spare = _load(path, {*DYNAMICS, *wanted})
    if "transitions" not in arrays and "next_states" not in arrays:
        raise ValueError(
            f"{path} has the arrays {[*arrays, *spare]}. Save `transitions`, of shape (states, actions, "
            "states); or `next_states`, and their `probs` if there are several."
        )
    _check_array_names(path, arrays, spare)
    moves: Any = arrays.get("transitions", arrays.get("next_states"))
    counts = (
        (moves.shape[1], moves.shape[0] // max(moves.shape[1], 1))
        if sparse.issparse(moves)
        else moves.shape[:2]
    )
    if len(counts) < 2:
        section.fail("file", f"has moves of shape {moves.shape}. Begin their axes with (states, actions).")
    check_cells(*counts)
    states, actions = (
        _names(section, key, arrays, it) for key, it in zip(("states", "actions"), counts, strict=True)
    )
    masks: dict[str, Any] = {key: arrays.get(key) for key in ("terminal", "allowed", "initial")}
    if "terminal" in section:
        masks["terminal"] = marked(section, "terminal", "state", states)
    with section.blamed("file"):
        if "transitions" in arrays:
            mdp = MDP(moves, **masks)
        else:
            mdp = MDP.from_successors(moves, arrays.get("probs"), **masks)
        features = {
            name: _feature(name, arrays[name], mdp) for name in wanted if name in arrays.keys() - {*DYNAMICS}
        }
    return World(mdp, states, actions, features, spare=spare)


def _load(path: Path, wanted: Collection[str]) -> tuple[dict, list[str]]:
    """The wanted arrays, and the names of the others."""
    check_size(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            # NumPy trusts an array's header, and skips the CRC if damage makes the array shorter.
            if archive.zip and (damaged_name := archive.zip.testzip()):
                raise ValueError(f"{damaged_name} is damaged")
            if {"format", "shape", "data"} <= set(archive):
                matrix = sparse.csr_array(sparse.load_npz(path).tocoo())
                return {"transitions": matrix}, []
            arrays = {name: np.asarray(archive[name]) for name in archive if name in wanted}
            return arrays, [name for name in archive if name not in wanted]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read ({error}). Save it with numpy.savez, with plain arrays of numbers or of "
            "text; no pickle is ever loaded."
        ) from error


def _check_array_names(path: Path, loaded_names: Collection[str], unused_names: Collection[str]) -> None:
    """Raise a ValueError if an optional array is misspelt, since the MDP would be built without it."""
    for expected in "probs", "terminal", "allowed", "initial":
        for name in unused_names:
            if expected not in loaded_names and is_within_one_edit(name.casefold(), expected):
                raise ValueError(
                    f"{path} has an unused array {name!r} and no array {expected!r}. Rename it to "
                    f"{expected!r}, or remove it."
                )


def _names(section: Section, key: str, arrays: dict, count: int) -> Vocabulary:
    """From the problem file, or else from the archive, or else numbers."""
    if (names := read_names(section, key)) is None and key in arrays:
        with section.blamed("file"):
            names = Vocabulary.of(key.removesuffix("s"), arrays[key].astype(str).ravel())
    if names is not None and len(names) != count:
        section.fail("file", f"has {count} {key}, but {len(names)} are named. Name each once.")
    return names or Vocabulary.counting(count)


def _feature(name: str, amounts: np.ndarray, mdp: MDP) -> Feature:
    shapes = [(mdp.n_states, mdp.n_actions, mdp.n_states)[:axes] for axes in (1, 2, 3)]
    if amounts.shape not in shapes or amounts.dtype.kind not in "biuf" or not np.isfinite(amounts).all():
        raise ValueError(
            f"the feature {name!r} is {amounts.dtype} of shape {amounts.shape}. "
            f"Save finite numbers of shape {' or '.join(map(str, shapes))}."
        )
    return Feature.listed(amounts, *ROLES[: amounts.ndim])
