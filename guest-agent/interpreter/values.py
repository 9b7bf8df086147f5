"""What a Python value's result has beyond its own `_repr_*_` methods, with or without IPython."""

import contextlib
import io
import sys
from typing import Any

from .outputs import CHART, TABLE, Bundle


def is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, no value has its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_figure(value: Any) -> bool:
    return is_instance(value, "matplotlib.figure", "Figure")


def close_if_figure(value: Any) -> None:
    """Keeps a figure that has been shown from being shown again when the cell ends."""
    if "matplotlib.pyplot" in sys.modules and is_figure(value):
        sys.modules["matplotlib.pyplot"].close(value)


def add_figure(bundle: Bundle, figure: Any) -> None:
    from .charts import describe_figure
    if figure.axes and not any(kind.startswith("image/") for kind in bundle):
        image = io.BytesIO()
        figure.savefig(image, format="png", bbox_inches="tight")
        bundle["image/png"] = image.getvalue()
    # A figure that cannot be described is still shown.
    with contextlib.suppress(Exception):
        bundle[CHART] = describe_figure(figure)


def complete(bundle: Bundle, value: Any) -> None:
    if type(value) is str:
        bundle["text/plain"] = value
    elif type(value) in (dict, list):
        bundle["application/json"] = value
    elif is_instance(value, "pandas", "DataFrame"):
        from .tables import describe_table
        with contextlib.suppress(Exception):
            bundle[TABLE] = describe_table(value)
    elif is_figure(value):
        add_figure(bundle, value)
