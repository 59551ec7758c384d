"""What all figures share. Matplotlib is imported only when one is made."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = "matplotlib.figure.Figure"


def new_figure(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A figure that belongs to no window, and its 2D array of axes. Sizes are each panel's."""
    import matplotlib.figure

    size = (columns * width, rows * height + 0.4)
    figure = matplotlib.figure.Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def literal(name: str) -> str:
    """A user's name as Matplotlib must have it to show it as it is."""
    name = str(name).replace("$", r"\$")
    return f" {name}" if name.startswith("_") else name  # A legend would skip it.
