"""Finds the boxes of a box plot. matplotlib keeps only their lines.

For each box it draws, in this order: the outline, the lower whisker, the upper whisker, two caps,
the median, the mean and the outliers. All but the whiskers and the median are optional.
"""

import math
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

Box = Dict[str, Any]
# After the whiskers: two caps, the median, the mean and the outliers.
LATER_LINES_MAX = 5


class Line(NamedTuple):
    positions: List[float]
    values: List[float]
    is_markers: bool

    def is_whisker(self, position: float) -> bool:
        return not self.is_markers and self.positions == [position, position]

    def is_crossbar(self, position: float) -> bool:
        return (len(self.values) == 2 and self.values[0] == self.values[1] and
                min(self.positions) < position < max(self.positions))


def read_box(lower: Line, upper: Line, later: List[Line]) -> Optional[Tuple[float, Box]]:
    position = lower.positions[0] if lower.positions else math.nan
    if not lower.is_whisker(position) or not upper.is_whisker(position):
        return None
    (first_quartile, low), (third_quartile, high) = lower.values, upper.values
    crossbars: List[float] = []
    outliers: List[float] = []
    for line in later:
        if line.is_markers and set(line.positions) <= {position}:
            outliers = [value for value in line.values if not low <= value <= high]
        elif line.is_crossbar(position):
            crossbars.append(line.values[0])
        else:
            break
    if len(crossbars) > 2:
        del crossbars[:2]
    if not crossbars or not low <= first_quartile <= crossbars[0] <= third_quartile <= high:
        return None
    return position, {"min": low, "first_quartile": first_quartile, "median": crossbars[0],
                      "third_quartile": third_quartile, "max": high, "outliers": outliers}


def find_boxes(artists: Any, along: int) -> List[Tuple[float, Box]]:
    """Each box, with its position. `along` is 0 if they stand along the x axis, and 1 for y."""
    if sum(len(each.get_xydata()) == 2 for each in artists) < 3:
        return []
    lines = [Line(each.get_xydata()[:, along].tolist(), each.get_xydata()[:, 1 - along].tolist(),
                  each.get_linestyle() == "None") for each in artists]
    boxes = (read_box(lines[at - 2], lines[at - 1], lines[at:at + LATER_LINES_MAX])
             for at in range(2, len(lines)))
    return [box for box in boxes if box]
