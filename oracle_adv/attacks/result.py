"""What an attack returns."""

import equinox as eqx
from jaxtyping import Array, Float, Int, PyTree

from ..core.status import PerSample
from .gradients import GradientKind


class AttackHistory(eqx.Module):
    """The path of a search: one column for each gradient evaluation, and one for the last point.

    Entries are NaN where the solve failed.

    Attributes:
        objective: The value that was maximised.
        error: The true error: the 2-norm of the model's output minus the oracle's.
        boundary_ratio: The size of the perturbation over the radius. It is 1 on the boundary.
        step_angle: The angle in degrees between a perturbation and the one before. It is NaN if
            either is zero, as at the clean input.
    """

    objective: Float[Array, "batch points"]
    error: Float[Array, "batch points"]
    boundary_ratio: Float[Array, "batch points"]
    step_angle: Float[Array, "batch points"]


class AttackResult(PerSample):
    """What `attack` found for each sample. Its error is a lower bound on the worst error.

    Attributes:
        inputs: The attacked inputs.
        model_inputs: What the model reads for them. It equals `inputs`, except in a `Rollout`.
        labels: The oracle's targets for them. They are NaN where the solve failed.
        predictions: The model's outputs for them.
        error: The 2-norm of the prediction minus the label, whatever the objective was.
        clean_error: That error at the clean input.
        target_norm: The 2-norm of the label, over `output_scale`. It makes an error relative.
        clean_target_norm: That norm at the clean input.
        objective: The objective at the attacked input.
        status: A [`Status`][oracle_adv.Status] code. `ok` is true where the error is valid and
            the search had a gradient.
        num_solves: The number of solver calls. A solve with its VJP counts once.
        num_rejected: The number of steps that were taken back because the oracle failed there.
        history: The path of the search, or `None` without `history=True`.
        gradient: Which kind of gradient the search had.
    """

    inputs: PyTree[Array]
    model_inputs: PyTree[Array]
    labels: PyTree[Array]
    predictions: PyTree[Array]
    error: Float[Array, " batch"]
    clean_error: Float[Array, " batch"]
    target_norm: Float[Array, " batch"]
    clean_target_norm: Float[Array, " batch"]
    objective: Float[Array, " batch"]
    status: Int[Array, " batch"]
    num_solves: Int[Array, " batch"]
    num_rejected: Int[Array, " batch"]
    history: AttackHistory | None
    gradient: GradientKind = eqx.field(static=True)

    @property
    def loss_increase(self) -> Float[Array, " batch"]:
        """The rise of half the squared error from the clean input: the paper's attack metric."""
        return (self.error - self.clean_error) * (self.error + self.clean_error) / 2
