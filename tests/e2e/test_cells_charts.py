"""Pictures, `chart` and `data`, with the newest libraries and with those of the data image."""

import base64

import pytest
from cells import Notebook, sandbox_of_recipe, sandboxes_without_vms
from harness import ROOT

pytestmark = [pytest.mark.long, pytest.mark.once]
IMPORTS = "import datetime, matplotlib.pyplot as plt, numpy as np, pandas as pd"


@pytest.fixture(scope="module", params=["newest", "data_image"])
def cell(tmp_path_factory, request):
    if request.param == "newest":
        with sandboxes_without_vms(tmp_path_factory) as sandboxes, sandboxes.open("newest") as box:
            box.cell(IMPORTS)
            yield Notebook(box)
    else:
        with sandbox_of_recipe(tmp_path_factory, ROOT / "images/data") as box:
            box.cell(IMPORTS)
            yield Notebook(box)


def pictures(execution):
    assert not execution.error, execution.error
    found = [each for each in execution.results if "png" in each]
    assert all(base64.b64decode(each["png"], validate=True)[1:4] == b"PNG" for each in found)
    return found


@pytest.fixture
def chart(cell):
    def of(code):
        [picture] = pictures(cell(code))
        return picture["chart"]

    return of


def column(chart, name):
    return [each[name] for each in chart["elements"]]


@pytest.mark.parametrize("code, count", [
    ("plt.plot([1]); plt.show(); plt.plot([2]);", 2),
    ("figure, axes = plt.subplots(); figure", 1),
    ("%matplotlib inline\nplt.plot([1]); plt.savefig('/tmp/a.png'); plt.close()", 0),
    ("from matplotlib.figure import Figure\nf = Figure(); f.subplots(); f", 1),
    ("from PIL import Image\nimage = Image.new('RGB', (2, 2)); image.show(); image", 2),
])
def test_pictures(cell, code, count):
    assert len(pictures(cell(code))) == count


def test_a_figure_that_cannot_be_drawn_fails_only_its_cell(cell):
    assert cell("plt.title('$\\\\nothing$');").error["name"] == "ValueError"
    assert cell("1").text == "1"


def test_a_data_frame(cell):
    [table] = cell("pd.DataFrame({'x': [1.234e-12, None],\n"
                   "              'at': pd.to_datetime(['2024-02-29'] * 2)})").results
    assert table["data"] == {"x": [1.234e-12, None], "at": ["2024-02-29T00:00:00.000"] * 2}
    assert "<table" in table["html"]


def test_lines(chart):
    found = chart("plt.plot([1, 2, 3], [10, np.nan, 1000], label='a'); plt.plot([1], [5])\n"
                  "plt.axhline(7); plt.scatter([2], [2]); plt.yscale('log'); plt.xticks([1, 3])\n"
                  "plt.title('T'); plt.xlabel('Time (s)'); plt.ylabel('Mass [kg]');")
    assert 100 in found.pop("y_ticks") and found.pop("y_tick_labels")
    assert found == {
        "type": "line", "title": "T", "x_label": "Time (s)", "x_unit": "s", "y_label": "Mass [kg]",
        "y_unit": "kg", "x_scale": "linear", "y_scale": "log", "x_ticks": [1, 3],
        "x_tick_labels": ["1", "3"],
        "elements": [{"label": "a", "points": [[1, 10], [3, 1000]]},
                     {"label": "Line 1", "points": [[1, 5]]}]}


@pytest.mark.parametrize("code", [
    "plt.plot([datetime.date(2023, 9, 1), datetime.date(2023, 9, 2)], [1, 2])",
    "plt.scatter(np.array(['2023-09-01', '2023-09-02'], 'datetime64[D]'), [1, 2])",
    "pd.Series([1, 2], pd.date_range('2023-09-01', periods=2)).plot()",
])
def test_dates(chart, code):
    found = chart(code)
    assert (found["x_scale"], found["y_scale"]) == ("datetime", "linear")
    assert column(found, "points") == [[["2023-09-01T00:00:00.000Z", 1],
                                        ["2023-09-02T00:00:00.000Z", 2]]]
    assert all(tick.startswith("2023-0") for tick in found["x_ticks"])


def test_scatter_and_categories(chart):
    found = chart("plt.colorbar(plt.scatter([1, 2], ['A', 'B'], c=[1, 2], label='s'))\n"
                  "plt.plot([3], ['A'], 'o'); plt.xlabel('f(x)')")
    assert (found["type"], found["title"], found["x_unit"]) == ("scatter", None, None)
    assert (found["y_scale"], found["y_tick_labels"]) == ("categorical", ["A", "B"])
    assert column(found, "points") == [[[1, "A"], [2, "B"]], [[3, "A"]]]


@pytest.mark.parametrize("code, bars", [
    ("plt.bar(['a', 'b'], [5, 5], label='g')", [("a", "g", 5), ("b", "g", 5)]),
    ("plt.barh(['a', 'b'], [1, -2])", [("a", "Group 0", 1), ("b", "Group 0", -2)]),
    ("plt.bar([2020, 2021], [1, 2], yerr=1)", [("2020", "Group 0", 1), ("2021", "Group 0", 2)]),
    ("plt.hist([0, 0, 4], bins=2, label='h')", [("1", "h", 2), ("3", "h", 1)]),
    ("pd.DataFrame({'p': [1, 2], 'q': [3, 4]}, ['a', 'b']).plot.bar()",
     [("a", "p", 1), ("b", "p", 2), ("a", "q", 3), ("b", "q", 4)]),
    ("pd.DataFrame({'p': [0.1], 'q': [0.2]}, ['a']).plot.bar(stacked=True)",
     [("a", "p", 0.1), ("a", "q", 0.2)]),
    ("import seaborn; seaborn.barplot(x=['a', 'a'], y=[1, 2], hue=['p', 'q'])",
     [("a", "p", 1), ("a", "q", 2)]),
])
def test_bars(chart, code, bars):
    found = chart(code)
    assert found["type"] == "bar"
    assert [(each["label"], each["group"], each["value"]) for each in found["elements"]] == bars


def test_a_pie(chart):
    assert chart("plt.pie([90, 10], labels=['a', 'b'], startangle=90, shadow=True)") == {
        "type": "pie", "title": None, "elements": [{"label": "a", "angle": 324, "radius": 1},
                                                   {"label": "b", "angle": 36, "radius": 1}]}


@pytest.mark.parametrize("code", [
    "plt.boxplot(list(data.values())); plt.xticks([1, 2], data)",
    "plt.boxplot(list(data.values()), patch_artist=True, notch=True, showmeans=True, "
    "showcaps=False); plt.xticks([1, 2], data)",
    "import seaborn; seaborn.boxplot(data=pd.DataFrame(data), orient='h')",
    "pd.DataFrame(data).boxplot()",
])
def test_boxes(chart, code):
    found = chart(f"data = {{'a': [95, 89, 76, 91, 84, 87], 'b': [3] * 6}}\n{code}")
    assert found["type"] == "box_and_whisker"
    assert [list(each.values()) for each in found["elements"]] == [
        ["a", 84, 84.75, 88, 90.5, 95, [76]], ["b", 3, 3, 3, 3, 3, []]]


def test_several_axes_and_unknown_charts(chart):
    found = chart("figure, (a, b, c) = plt.subplots(3); figure.suptitle('All'); c.set_title('C')\n"
                  "a.plot([1]); b.bar('a', 1); c.imshow([[1]])\n"
                  "figure.add_subplot(polar=True).plot(1)")
    assert (found["type"], found["title"]) == ("superchart", "All")
    assert column(found, "type") == ["line", "bar", "unknown", "unknown"]
    assert found["elements"][2] == {"type": "unknown", "title": "C", "elements": []}
    assert chart("plt.plot(np.zeros(100_001))")["type"] == "unknown"
