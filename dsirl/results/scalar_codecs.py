"""How a saved result stores the scalar types that JSON lacks. Any of them may be a user's label."""

import datetime
import decimal
import fractions
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Codec(NamedTuple):
    """`encode` converts an instance to simpler values, which are encoded in turn. `decode` inverts it."""

    module: str
    class_name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]

    def accepts(self, value: Any) -> bool:
        # A module that was never imported has no instances, and pandas is slow to import.
        return isinstance(value, getattr(sys.modules.get(self.module), self.class_name, ()))


def _import_pandas() -> Any:
    import pandas

    return pandas


def _encode_numpy_scalar(value: np.generic) -> list[str]:
    array = np.asarray(value)
    return [array.dtype.str, array.tobytes().hex()]


def _encode_time_zone(value: Any) -> str | datetime.timedelta | None:
    """The IANA key of a zoneinfo or pytz zone; otherwise the UTC offset, which a naive value lacks."""
    return getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None) or value.utcoffset()


def _decode_time_zone(zone: str | datetime.timedelta | None) -> datetime.tzinfo | None:
    if zone is None:
        return None
    return zoneinfo.ZoneInfo(zone) if isinstance(zone, str) else datetime.timezone(zone)


def _decode_timestamp(fields: list[Any]) -> Any:
    utc_time, zone = _import_pandas().Timestamp(fields[0]), _decode_time_zone(fields[1])
    return utc_time if zone is None else utc_time.tz_localize("UTC").tz_convert(zone)


def _encode_datetime(value: datetime.datetime) -> str | list[str]:
    zone = _encode_time_zone(value)
    return [value.isoformat(), zone] if isinstance(zone, str) else value.isoformat()


def _decode_datetime(fields: str | list[str]) -> datetime.datetime:
    if isinstance(fields, str):
        return datetime.datetime.fromisoformat(fields)
    value = datetime.datetime.fromisoformat(fields[0])
    # Converting through UTC would shift a local time that daylight saving skips.
    local_time = value.replace(tzinfo=_decode_time_zone(fields[1]))
    return local_time.replace(fold=int(local_time.utcoffset() != value.utcoffset()))


# By the key in the file. A subclass precedes its base class.
CODECS = {
    "numpy": Codec(
        "numpy",
        "generic",
        _encode_numpy_scalar,
        lambda fields: np.frombuffer(bytes.fromhex(fields[1]), fields[0])[0],
    ),
    "pandas.NA": Codec("pandas.api.typing", "NAType", lambda _: None, lambda _: _import_pandas().NA),
    "pandas.NaT": Codec("pandas.api.typing", "NaTType", lambda _: None, lambda _: _import_pandas().NaT),
    "pandas.Timestamp": Codec(
        "pandas", "Timestamp", lambda value: [value.asm8, _encode_time_zone(value)], _decode_timestamp
    ),
    "pandas.Timedelta": Codec(
        "pandas", "Timedelta", lambda value: value.asm8, lambda value: _import_pandas().Timedelta(value)
    ),
    "pandas.Period": Codec(
        "pandas",
        "Period",
        lambda value: [value.ordinal, value.freqstr],
        lambda fields: _import_pandas().Period(ordinal=fields[0], freq=fields[1]),
    ),
    "pandas.Interval": Codec(
        "pandas",
        "Interval",
        lambda value: [value.left, value.right, value.closed],
        lambda fields: _import_pandas().Interval(*fields),
    ),
    "datetime": Codec("datetime", "datetime", _encode_datetime, _decode_datetime),
    "date": Codec("datetime", "date", datetime.date.isoformat, datetime.date.fromisoformat),
    "time": Codec("datetime", "time", datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": Codec(
        "datetime",
        "timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda fields: datetime.timedelta(*fields),
    ),
    "bytes": Codec("builtins", "bytes", bytes.hex, bytes.fromhex),
    "decimal": Codec("decimal", "Decimal", str, decimal.Decimal),
    "fraction": Codec("fractions", "Fraction", str, fractions.Fraction),
    "uuid": Codec("uuid", "UUID", str, uuid.UUID),
}
