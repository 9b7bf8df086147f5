"""A result's `data`: the columns of a pandas DataFrame, with every digit kept."""

import contextlib
import datetime
import math
import numbers
import re
import sys
from typing import Any, Dict, Optional

from .json_values import INTEGER_LIMIT

TABLE_CELLS_MAX = 100_000


def distinct_keys(pairs: Any) -> Dict[str, Any]:
    """An object with every value. A repeated name gets ".1", ".2" and so on, as in read_csv."""
    pairs = [(str(key), value) for key, value in pairs]
    given = {key for key, _ in pairs}
    repeats: Dict[str, int] = {}
    result: Dict[str, Any] = {}
    for key, value in pairs:
        name = key
        while name in result or (name != key and name in given):
            repeats[key] = repeats.get(key, 0) + 1
            name = f"{key}.{repeats[key]}"
        result[name] = value
    return result


def exact_number(value: Any) -> Any:
    """A Decimal, Fraction or long double: as a number if that loses no digit, or else as text."""
    with contextlib.suppress(OverflowError, ValueError):
        if abs(float(value)) < INTEGER_LIMIT and value == int(value):
            return int(value)
        if value == float(value) or value == type(value)(repr(float(value))):
            return table_cell(float(value))
    return str(value)


def exact_time(value: Any) -> str:
    """ISO 8601, in UTC if it has a zone, with milliseconds or as many more digits as it has."""
    zone = ""
    if value.tzinfo:
        value, zone = value.astimezone(datetime.timezone.utc), "Z"
    fraction = f"{value.microsecond:06}{getattr(value, 'nanosecond', 0):03}"
    return f"{value.isoformat()[:19]}.{re.sub('(000){1,2}$', '', fraction)}{zone}"


def table_cell(value: Any) -> Any:
    """A DataFrame's value for JSON. pandas' own to_json() rounds numbers and times."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < INTEGER_LIMIT else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    pandas: Any = sys.modules["pandas"]
    numpy: Any = sys.modules["numpy"]
    if isinstance(value, dict):
        return distinct_keys((key, table_cell(item)) for key, item in value.items())
    if isinstance(value, numpy.ndarray) and value.ndim == 0:
        return table_cell(value[()])
    if isinstance(value, (list, tuple, set, frozenset, numpy.ndarray, pandas.Series)):
        return [table_cell(item) for item in value]
    if pandas.isna(value) is True:
        return None
    if isinstance(value, (datetime.timedelta, numpy.timedelta64)):
        return pandas.Timedelta(value).isoformat()
    if isinstance(value, numpy.datetime64):
        return exact_time(pandas.Timestamp(value))
    if isinstance(value, datetime.datetime):
        return exact_time(value)
    if isinstance(value, datetime.date):
        return exact_time(datetime.datetime.combine(value, datetime.time()))
    if isinstance(value, (complex, numpy.complexfloating)):
        return {"real": table_cell(value.real), "imag": table_cell(value.imag)}
    if isinstance(value, numpy.generic) and not isinstance(value, numpy.longdouble):
        return table_cell(value.item())
    if isinstance(value, numbers.Number):
        return exact_number(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def describe_table(frame: Any) -> Optional[Dict[str, Any]]:
    if frame.size > TABLE_CELLS_MAX:
        return None
    return distinct_keys((name, [table_cell(item) for item in column.tolist()])
                         for name, column in frame.items())
