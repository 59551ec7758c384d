"""Find where a learned surrogate and its solver disagree, and train the gap away."""

from .attacks.adaptive import Adaptive
from .attacks.ball import LpBall
from .attacks.band_limited import BandLimitedBall
from .attacks.constraints import AbstractConstraint, Region
from .attacks.driver import attack
from .attacks.flips import Flips
from .attacks.gradients import GradientKind
from .attacks.objectives import (
    AbstractObjective,
    Discrepancy,
    FixedTarget,
    ModelChange,
    NearestTarget,
    Residual,
)
from .attacks.result import AttackHistory, AttackResult
from .attacks.rules import AbstractRule, Add, Probe, Replace
from .attacks.stateful_rules import Accumulate, Adam, OptaxRule
from .attacks.verify import Verification, verify
from .error import ErrorOperator, Evaluation
from .fields.sampler import random_field
from .fields.spectra import GaussianSpectrum, LaplacianSpectrum, MaternSpectrum, PowerLawSpectrum
from .fields.transforms import (
    add_sawtooth,
    log_abs_centred,
    rescale,
    signed,
    square_centred,
    threshold,
)
from .labels import Labelled, label
from .metrics.generalisation import GeneralisationError, generalisation_error
from .models.adapted import Adapted, Affine, normalised
from .models.deeponet import DeepONet
from .models.fno import FNO
from .models.recurrent import Recurrent
from .models.saving import load_model, save_model
from .oracles.base import AbstractJaxOracle, AbstractOracle, AbstractTimeOracle
from .oracles.burgers import Burgers
from .oracles.darcy import Darcy
from .oracles.etdrk4 import ETDRK4
from .oracles.function import FunctionOracle
from .oracles.grid import FourierGrid
from .oracles.implicit import ImplicitOracle
from .oracles.navier_stokes import NavierStokes
from .oracles.rollout import Frames, Rollout
from .oracles.spectral import AbstractSpectralPDE
from .oracles.wrappers import BorrowedGradient, Resampled
from .problems.burgers import burgers_problem
from .problems.darcy import darcy_problem
from .problems.navier_stokes import navier_stokes_problem
from .problems.problem import Problem
from .report.experiment import run_experiment
from .resampling import resample
from .status import Solution, Status
from .training.loop import Epoch, TrainResult, train
from .training.losses import RelativeLoss, SquaredLoss
from .training.sources import AbstractSource, Attacked, Draw, Reuse
from .training.step import Seeds, StepReport, Trainer, TrainState, train_step

__all__ = [
    "ETDRK4",
    "FNO",
    "AbstractConstraint",
    "AbstractJaxOracle",
    "AbstractObjective",
    "AbstractOracle",
    "AbstractRule",
    "AbstractSource",
    "AbstractSpectralPDE",
    "AbstractTimeOracle",
    "Accumulate",
    "Adam",
    "Adapted",
    "Adaptive",
    "Add",
    "Affine",
    "AttackHistory",
    "AttackResult",
    "Attacked",
    "BandLimitedBall",
    "BorrowedGradient",
    "Burgers",
    "Darcy",
    "DeepONet",
    "Discrepancy",
    "Draw",
    "Epoch",
    "ErrorOperator",
    "Evaluation",
    "FixedTarget",
    "Flips",
    "FourierGrid",
    "Frames",
    "FunctionOracle",
    "GaussianSpectrum",
    "GeneralisationError",
    "GradientKind",
    "ImplicitOracle",
    "Labelled",
    "LaplacianSpectrum",
    "LpBall",
    "MaternSpectrum",
    "ModelChange",
    "NavierStokes",
    "NearestTarget",
    "OptaxRule",
    "PowerLawSpectrum",
    "Probe",
    "Problem",
    "Recurrent",
    "Region",
    "RelativeLoss",
    "Replace",
    "Resampled",
    "Residual",
    "Reuse",
    "Rollout",
    "Seeds",
    "Solution",
    "SquaredLoss",
    "Status",
    "StepReport",
    "TrainResult",
    "TrainState",
    "Trainer",
    "Verification",
    "add_sawtooth",
    "attack",
    "burgers_problem",
    "darcy_problem",
    "generalisation_error",
    "label",
    "load_model",
    "log_abs_centred",
    "navier_stokes_problem",
    "normalised",
    "random_field",
    "resample",
    "rescale",
    "run_experiment",
    "save_model",
    "signed",
    "square_centred",
    "threshold",
    "train",
    "train_step",
    "verify",
]
