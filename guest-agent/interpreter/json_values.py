"""Checks that a value can be sent as JSON with nothing lost."""

import contextlib
import json
from typing import Any, Dict

# The host refuses a number that is too large for a double, and very deep nesting.
INTEGER_LIMIT = 10 ** 308
DEPTH_MAX = 50


def host_can_read(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict) and any("\0" in key for key in value):
        return False
    if isinstance(value, (dict, list)):
        items = value.values() if isinstance(value, dict) else value
        return depth < DEPTH_MAX and all(host_can_read(item, depth + 1) for item in items)
    return not isinstance(value, int) or abs(value) < INTEGER_LIMIT


def unique_members(pairs: Any) -> Dict[str, Any]:
    """The keys 1 and "1" are one key in JSON, which would lose a value."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError
    return members


def as_json(value: Any) -> Any:
    """A copy of plain data; None if JSON cannot hold it."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        copy = json.loads(json.dumps(value, allow_nan=False), object_pairs_hook=unique_members)
        return copy if host_can_read(copy) else None
    return None
