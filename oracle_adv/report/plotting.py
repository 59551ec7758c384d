"""What all figures share. Matplotlib is imported only when one is made.

Drawing is a good part of an audit's time, so the figures do without the slowest parts of
Matplotlib. They have fixed margins, since a layout engine measures every label several times, and
their logarithmic axes have neither minor ticks nor labels that need the TeX parser.
"""

import dataclasses
import io
import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
else:
    Axes = "matplotlib.axes.Axes"
    Axis = "matplotlib.axis.Axis"
    Figure = "matplotlib.figure.Figure"

_DPI = 130
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_LABEL_SHARES = {"x": 0.19, "y": 0.08}  # The share of an axis that the label of one tick needs.
_PLAIN_POWERS = (-3, 4)  # Between these powers of ten, a tick's label is written out in full.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes of a grid of panels, in inches, for Matplotlib's default font size of 10.

    Attributes:
        width: Of one panel's frame, without its labels.
        height: Likewise.
        column_gap: Between the frames of two columns.
        row_gap: Between the frames of two rows.
        left: The margin to the left of the first column's frames.
        right: The margin to the right of the last column's.
        top: The margin above the first row's.
        bottom: The margin below the last row's.
    """

    width: float
    height: float
    column_gap: float
    row_gap: float = 0.0
    left: float
    right: float = 0.25
    top: float
    bottom: float

    def size(self, rows: int, columns: int) -> tuple[float, float]:
        """The width and the height of the whole figure."""
        width = self.left + columns * self.width + (columns - 1) * self.column_gap + self.right
        height = self.top + rows * self.height + (rows - 1) * self.row_gap + self.bottom
        return width, height


def new_figure(rows: int, columns: int, layout: Layout) -> tuple[Figure, Any]:
    """A figure that belongs to no window, and its 2D array of axes."""
    import matplotlib.figure

    width, height = layout.size(rows, columns)
    zoom = max(matplotlib.rcParams["font.size"] / 10, 1)  # Larger labels need larger margins.
    figure = matplotlib.figure.Figure(figsize=(zoom * width, zoom * height))
    figure.set_layout_engine("none")
    spacing = {
        "left": layout.left / width,
        "right": 1 - layout.right / width,
        "bottom": layout.bottom / height,
        "top": 1 - layout.top / height,
        "wspace": layout.column_gap / layout.width,
        "hspace": layout.row_gap / layout.height,
    }
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw=spacing)


def use_linear_ticks(axis: Axis, *, max_intervals: int = 8) -> None:
    """Gives an axis a few round ticks, whose labels are short enough for the margins."""
    from matplotlib import ticker

    axis.set_major_locator(ticker.MaxNLocator(nbins=max_intervals, steps=[1, 2, 5, 10]))
    formatter = ticker.ScalarFormatter()
    formatter.set_powerlimits(_PLAIN_POWERS)
    axis.set_major_formatter(formatter)


def use_log_ticks(axis: Axis) -> None:
    """Marks a logarithmic axis at powers of ten, and at 2 and 5 times them if it is short."""
    from matplotlib import ticker

    axis.set_minor_locator(ticker.NullLocator())
    low, high = axis.get_view_interval()
    if high < 5 * low:  # It might hold only one of those ticks.
        use_linear_ticks(axis, max_intervals=3 if axis.axis_name == "x" else 6)  # pyright: ignore
        return
    powers = 10.0 ** np.arange(math.floor(math.log10(low)), math.log10(high))
    ticks = [float(tick) for tick in np.outer(powers, (1, 2, 5)).flat if low <= tick <= high]
    if far_enough_apart(axis, ticks) != ticks and np.count_nonzero(powers >= low) > 1:
        ticks = [float(power) for power in powers if power >= low]
    axis.set_major_locator(ticker.FixedLocator(far_enough_apart(axis, ticks)))
    if 10.0 ** _PLAIN_POWERS[0] < 2 * low and high < 10.0 ** _PLAIN_POWERS[1]:
        axis.set_major_formatter("{x:g}")
    else:
        axis.set_major_formatter(lambda value, _: _with_power_of_ten(value))
        # Matplotlib's own font has the superscripts, which a user's font may lack.
        axis.set_tick_params(labelfontfamily="DejaVu Sans")


def far_enough_apart(axis: Axis, ticks: list[float]) -> list[float]:
    """Those of a logarithmic axis's increasing ticks whose labels have room beside each other."""
    low, high = axis.get_view_interval()
    least_gap = _LABEL_SHARES[axis.axis_name] * math.log(high / low)  # pyright: ignore
    kept = ticks[:1]
    for tick in ticks[1:]:
        if math.log(tick / kept[-1]) >= least_gap:
            kept.append(tick)
    return kept


def literal(name: str) -> str:
    """A user's name, escaped so that Matplotlib shows it as it is."""
    name = str(name).replace("$", r"\$")
    return f" {name}" if name.startswith("_") else name  # A legend would skip it.


def as_png(figure: Figure) -> bytes:
    """A figure as the bytes of a PNG file."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=_DPI)
    return content.getvalue()


def _with_power_of_ten(value: float) -> str:
    """A number as a tick's label: a power of ten, after its factor unless that is 1."""
    factor, exponent = np.format_float_scientific(value, precision=2).split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if float(factor) == 1 else f"{float(factor):g}\N{MULTIPLICATION SIGN}{power}"
