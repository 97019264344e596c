"""Saving and loading is the identity, and a damaged file is reported."""

import datetime
import decimal
import fractions
import io
import tracemalloc
import uuid
import zipfile
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dsirl
from dsirl.results.base import Result
from dsirl.results.saving import save

FORMAT_1_FILES = sorted((Path(__file__).parent / "saved" / "format1").glob("*.dsirl"))
BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
LABELS = [
    *(None, True, 0, 2**70, -0.0, 0.1, float("inf"), "", "nan", "é\0\ud800", b"\0\xff"),
    *(np.nan, float("nan"), float("nan"), np.float32("nan"), np.float64("nan"), pd.NA, pd.NaT),
    *(np.True_, np.int8(-3), np.uint64(2**64 - 1), np.float32(0.1), np.str_(""), np.str_("ab")),
    *(np.datetime64("2026-03-01T01:02:03.000000004"), np.datetime64("2026-03"), np.datetime64("NaT", "s")),
    *(np.timedelta64(5, "ns"), np.timedelta64(2, "M"), pd.Timedelta(1), datetime.timedelta(-1, 2, 3)),
    pd.Timestamp("2026-03-01 01:02:03.000000004"),
    pd.Timestamp("1200-03-01").as_unit("s"),
    pd.Timestamp("2026-10-25 00:30", tz="UTC").tz_convert(BERLIN),
    pd.Timestamp("2026-10-25 01:30", tz="UTC").tz_convert(BERLIN),
    pd.Timestamp("2026-03-01 12:00+05:30"),
    pd.Timestamp("2026-03-01", tz="UTC"),
    *(pd.Period("2026Q1"), pd.Period("2026-03-01", "W"), pd.Interval(0.5, 2.0, "left")),
    pd.Interval(pd.Timestamp("2026-01-01"), pd.Timestamp("2026-02-01")),
    *(datetime.date(2026, 3, 1), datetime.time(1, 2, 3, 4), datetime.datetime(2026, 3, 1, 1, 2, 3, 4)),
    datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN),
    datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), ()),
]


def describe(value):
    """A form that compares types, order and every bit, so that NaN equals NaN."""
    match value:
        case dict():
            content = describe(list(value.items()))
        case list() | tuple():
            content = list(map(describe, value))
        case Result():
            content = describe(value._state())
        case np.ndarray():
            items = describe(value.tolist()) if value.dtype == object else value.tobytes()
            content = value.dtype, value.shape, items
        case _:
            content = repr(value), getattr(value, "unit", None)
    return type(value), content


def draw_label(rng):
    if rng.random() < 0.2:
        return tuple(draw_label(rng) for _ in range(rng.integers(1, 4)))
    return LABELS[rng.integers(len(LABELS))]


def make_result(labels, rng):
    tables = rng.normal(size=(4, len(labels), 5))
    tables[rng.random(tables.shape) < 0.1] = np.nan
    dtypes = "?", ">i2", "f2", "f4", "c16", "M8[ns]", "U3", object
    policies = {
        label: rng.integers(9, size=(rng.integers(3), 3)).astype(dtypes[rng.integers(len(dtypes))]).T
        for label in labels
    }
    return dsirl.Interventions(labels, list("abcde"), *tables, rng.random(), policies)


def test_saving_and_loading_random_results_is_the_identity(tmp_path):
    rng = np.random.default_rng(0)
    for labels in [LABELS, *([draw_label(rng) for _ in range(5)] for _ in range(30))]:
        result = make_result(labels, rng)
        result.save(tmp_path / "result")
        assert describe(dsirl.load(tmp_path / "result")) == describe(result)


def test_nan_labels_remain_distinct_usable_keys(tmp_path):
    labels = [np.nan, float("nan"), float("nan"), np.float64("nan"), np.datetime64("NaT", "s"), pd.NaT]
    result = make_result(labels, np.random.default_rng(0))
    result.save(tmp_path / "result")
    loaded = dsirl.load(tmp_path / "result")
    assert loaded.names[0] is np.nan
    assert describe([loaded.policies[name] for name in loaded.names]) == describe([*result.policies.values()])


@pytest.mark.parametrize("path", FORMAT_1_FILES, ids=lambda path: path.stem)
def test_every_kind_of_result_is_unchanged_by_saving_again(path, tmp_path):
    (result := dsirl.load(path)).save(tmp_path / "result")
    assert describe(dsirl.load(tmp_path / "result")) == describe(result)


@pytest.mark.parametrize(
    ("value", "message"), [(frozenset(), "type frozenset"), (np.zeros(1, "V2"), r"dtype \|V2")]
)
def test_value_that_would_not_load_is_not_saved(tmp_path, value, message):
    with pytest.raises(ValueError, match=f"{message}.*cannot be saved"):
        save([value], tmp_path / "result")
    assert not list(tmp_path.iterdir())


def test_load_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save([1], tmp_path / "result")
    assert dsirl.load("~/result") == [1]


def generate_damaged_contents(content, count):
    rng = np.random.default_rng(0)
    for length in 0, len(content) - 1, len(content) - 71, *rng.integers(len(content), size=count // 10):
        yield content[:length]
    for index, bit in rng.integers((len(content), 8), size=(count, 2)):
        yield content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]


def test_every_truncation_and_bit_flip_is_reported(tmp_path):
    make_result(["a"], np.random.default_rng(0)).save(path := tmp_path / "result")
    content = path.read_bytes()
    for damaged_content in content + b"\0", *generate_damaged_contents(content, 1500):
        path.write_bytes(damaged_content)
        with pytest.raises(ValueError, match="result is damaged"):
            dsirl.load(path)


def test_damaged_format_1_file_is_reported_or_unchanged(tmp_path):
    """It has no checksum of the whole file, so damage to a field such as a timestamp has no effect."""
    source, path = FORMAT_1_FILES[0].with_name("posterior.dsirl"), tmp_path / "result"
    expected = describe(dsirl.load(source))
    for damaged_content in generate_damaged_contents(source.read_bytes(), 1000):
        path.write_bytes(damaged_content)
        try:
            actual = describe(dsirl.load(path))
        except ValueError as error:
            assert "result is damaged" in str(error)
        else:
            assert actual == expected


@pytest.mark.parametrize("declared_length", [10**3, 10**9])
def test_array_with_a_wrong_declared_shape_is_reported_without_allocating_it(tmp_path, declared_length):
    header, array = io.BytesIO(), io.BytesIO()
    np.save(header, np.frombuffer(b'{"version": 1, "result": {"array": "x"}}', np.uint8))
    fields = {"descr": "<f8", "fortran_order": False, "shape": (declared_length,)}
    np.lib.format.write_array_header_1_0(array, fields)
    with zipfile.ZipFile(tmp_path / "result", "w") as archive:
        archive.writestr("header.npy", header.getvalue())
        archive.writestr("x.npy", array.getvalue() + bytes(8 * 10**4))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"damaged.*does not match its shape"):
            dsirl.load(tmp_path / "result")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_damaged_array_header_in_an_environment_archive_is_reported(tmp_path):
    np.savez(path := tmp_path / "moves.npz", next_states=np.zeros((3000, 2), int))
    path.write_bytes(path.read_bytes().replace(b"(3000, 2)", b"(2000, 2)"))
    (tmp_path / "problem.toml").write_text(
        '[environment]\nfile = "moves.npz"\n[features]\nstep = {}\n'
        '[agents.walker]\nkind = "Soft"\nreward.step = 1\ndiscount = 0.9\n'
    )
    with pytest.raises(ValueError, match=r"next_states\.npy is damaged"):
        dsirl.read_problem(tmp_path)
