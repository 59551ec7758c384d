"""Keeping the codes of a table's texts from moving, since a fraction of one stands for nothing."""

from collections.abc import Collection, Mapping, Sequence

from jaxtyping import PyTree

from .data_ball import DataBall
from .variation import WIDEST_COUNT

Categories = Mapping[str, Sequence[str]]


def mask_without(columns: Collection[str], xs: PyTree) -> dict[str, bool] | None:
    """A mask that frees all inputs but these, or `None` if the inputs have none of them."""
    if not isinstance(xs, dict) or not any(name in columns for name in xs):
        return None
    return {name: name not in columns for name in xs}


def data_ball_for(xs: PyTree, categories: Categories, radius: float = 1.0) -> DataBall:
    """A `DataBall` that also fixes the columns with too many codes for it to recognise."""
    wide = [name for name, texts in categories.items() if len(texts) - 1 > WIDEST_COUNT]
    return DataBall(xs, radius, mask=mask_without(wide, xs))
