"""One axis of a chart. matplotlib plots dates and categories as numbers: this turns them back."""

import bisect
import importlib
import sys
from typing import Any, Dict, List, Union

from .tables import exact_time

# A bar or a box takes the name of a category that is at most this far away.
CATEGORY_REACH = 0.5


class Axis:
    def __init__(self, axis: Any) -> None:
        self.label: str = axis.get_label_text()
        self.ticks: List[float] = [float(each) for each in axis.get_majorticklocs()]
        formatter = axis.get_major_formatter()
        self.tick_labels: List[str] = list(map(str, formatter.format_ticks(self.ticks)))
        # The method replaced the attribute in matplotlib 3.10.
        converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        kind = type(converter).__name__
        # pandas plots a regular time series as counts of its period.
        self.period = getattr(axis, "freq", None) or getattr(axis.axes, "freq", None)
        self.period = self.period if kind == "PeriodConverter" else None
        self.scale: str = axis.get_scale()
        self.names: Dict[float, str] = {}

        if "Date" in kind or self.period:
            self.scale = "datetime"
        elif kind == "StrCategoryConverter":
            self.scale = "categorical"
            self.names = {float(at): str(name) for name, at in axis.units._mapping.items()}
        if type(axis.get_major_locator()).__name__ == "FixedLocator":
            self.names.update((at, name) for at, name in zip(self.ticks, self.tick_labels) if name)
        self.named = sorted(self.names)

    def date(self, position: float) -> str:
        if self.period:
            period = sys.modules["pandas"].Period(ordinal=round(position), freq=self.period)
            return exact_time(period.to_timestamp().tz_localize("UTC"))
        return exact_time(importlib.import_module("matplotlib.dates").num2date(position))

    def tick(self, position: float) -> Union[str, float]:
        return self.date(position) if self.scale == "datetime" else position

    def value(self, position: float) -> Union[str, float]:
        if self.scale == "categorical":
            return self.names.get(position, position)
        return self.tick(position)

    def name_at(self, position: float) -> str:
        """The label of a bar or a box. Those of a group stand beside their category's tick."""
        after = bisect.bisect(self.named, position)
        nearest = min(self.named[max(after - 1, 0):after + 1], default=None,
                      key=lambda at: abs(at - position))
        if nearest is not None and abs(nearest - position) <= CATEGORY_REACH:
            return self.names[nearest]
        return self.date(position) if self.scale == "datetime" else f"{position:.12g}"
