"""Find where a learned surrogate and its solver disagree, and train the gap away."""

from .attacks.adaptive import Adaptive
from .attacks.driver import attack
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
from .auditing.driver import audit
from .auditing.result import Audit
from .auditing.rollout_result import RolloutAudit
from .checking.dataset import DatasetCheck, check_dataset
from .checking.oracle import Check, OracleCheck, check_oracle
from .constraints.ball import LpBall
from .constraints.band_limited import BandLimitedBall
from .constraints.box import Box
from .constraints.data_ball import DataBall
from .constraints.flips import Flips
from .constraints.protocol import AbstractConstraint, Region
from .core.status import Solution, Status
from .data.dataset import Dataset, load_dataset
from .external.model import ExternalModel
from .external.oracle import ExternalOracle
from .external.torch_model import TorchModel
from .fields.power import fourier_quantiles, power_spectrum
from .fields.resampling import resample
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
from .fitting.losses import RelativeLoss, SquaredLoss
from .fitting.optimiser import linear_decay, soap
from .learning.guided import guided_attack
from .learning.proposing import propose
from .metrics.alignment import AlignedLoss
from .metrics.directions import direction_similarity, rank_angles, subspace_similarity
from .metrics.generalisation import GeneralisationError, generalisation_error
from .metrics.local import JacobianError, SingularTriplets, jacobian_error, singular_triplets
from .metrics.operator_norm import OperatorNorm, operator_norm, spectral_norm
from .metrics.probes import Landmarks, boundary_arc, boundary_gain, continuation, endpoint_cap
from .metrics.statistics import (
    Agreement,
    PairedTest,
    PowerLaw,
    agreement,
    paired_tests,
    power_law_fit,
)
from .metrics.suites import CrossAttack, SuiteError, cross_attack, suite_error
from .metrics.svd import Lanczos, PowerIteration
from .metrics.sweep import BudgetSweep, budget_sweep
from .models.adapted import Adapted, Affine, normalised
from .models.deeponet import DeepONet
from .models.fno import FNO
from .models.recurrent import Recurrent
from .models.saving import load_model, save_model
from .oracles.error_operator import ErrorOperator, Evaluation
from .oracles.function import FunctionOracle
from .oracles.jax_oracle import AbstractJaxOracle
from .oracles.labels import Labelled, label
from .oracles.protocol import AbstractOracle, AbstractTimeOracle
from .oracles.rollout import Frames, Rollout
from .oracles.tasks import AbstractTask
from .oracles.wrappers import BorrowedGradient, Resampled
from .problems.burgers import burgers_problem
from .problems.darcy import darcy_problem
from .problems.experiment import run_experiment
from .problems.kuramoto_sivashinsky import kuramoto_sivashinsky_problem
from .problems.navier_stokes import navier_stokes_problem
from .problems.problem import Problem
from .report.cases import plot_worst_cases
from .report.curves import (
    plot_attack_progress,
    plot_budget,
    plot_metrics,
    plot_spectra,
    plot_training,
)
from .report.findings import ModelAudit
from .solvers.burgers import Burgers
from .solvers.darcy import Darcy
from .solvers.etdrk4 import ETDRK4
from .solvers.fourier_grid import FourierGrid
from .solvers.implicit import ImplicitOracle
from .solvers.kuramoto_sivashinsky import KuramotoSivashinsky
from .solvers.navier_stokes import NavierStokes
from .solvers.spectral import AbstractSpectralPDE
from .training.batches import attacked_batches
from .training.history import Epoch, TrainResult
from .training.loop import train
from .training.random_sources import RandomClean, RandomSolver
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
    "AbstractTask",
    "AbstractTimeOracle",
    "Accumulate",
    "Adam",
    "Adapted",
    "Adaptive",
    "Add",
    "Affine",
    "Agreement",
    "AlignedLoss",
    "AttackHistory",
    "AttackResult",
    "Attacked",
    "Audit",
    "BandLimitedBall",
    "BorrowedGradient",
    "Box",
    "BudgetSweep",
    "Burgers",
    "Check",
    "CrossAttack",
    "Darcy",
    "DataBall",
    "Dataset",
    "DatasetCheck",
    "DeepONet",
    "Discrepancy",
    "Draw",
    "Epoch",
    "ErrorOperator",
    "Evaluation",
    "ExternalModel",
    "ExternalOracle",
    "FixedTarget",
    "Flips",
    "FourierGrid",
    "Frames",
    "FunctionOracle",
    "GaussianSpectrum",
    "GeneralisationError",
    "GradientKind",
    "ImplicitOracle",
    "JacobianError",
    "KuramotoSivashinsky",
    "Labelled",
    "Lanczos",
    "Landmarks",
    "LaplacianSpectrum",
    "LpBall",
    "MaternSpectrum",
    "ModelAudit",
    "ModelChange",
    "NavierStokes",
    "NearestTarget",
    "OperatorNorm",
    "OptaxRule",
    "OracleCheck",
    "PairedTest",
    "PowerIteration",
    "PowerLaw",
    "PowerLawSpectrum",
    "Probe",
    "Problem",
    "RandomClean",
    "RandomSolver",
    "Recurrent",
    "Region",
    "RelativeLoss",
    "Replace",
    "Resampled",
    "Residual",
    "Reuse",
    "Rollout",
    "RolloutAudit",
    "Seeds",
    "SingularTriplets",
    "Solution",
    "SquaredLoss",
    "Status",
    "StepReport",
    "SuiteError",
    "TorchModel",
    "TrainResult",
    "TrainState",
    "Trainer",
    "Verification",
    "add_sawtooth",
    "agreement",
    "attack",
    "attacked_batches",
    "audit",
    "boundary_arc",
    "boundary_gain",
    "budget_sweep",
    "burgers_problem",
    "check_dataset",
    "check_oracle",
    "continuation",
    "cross_attack",
    "darcy_problem",
    "direction_similarity",
    "endpoint_cap",
    "fourier_quantiles",
    "generalisation_error",
    "guided_attack",
    "jacobian_error",
    "kuramoto_sivashinsky_problem",
    "label",
    "linear_decay",
    "load_dataset",
    "load_model",
    "log_abs_centred",
    "navier_stokes_problem",
    "normalised",
    "operator_norm",
    "paired_tests",
    "plot_attack_progress",
    "plot_budget",
    "plot_metrics",
    "plot_spectra",
    "plot_training",
    "plot_worst_cases",
    "power_law_fit",
    "power_spectrum",
    "propose",
    "random_field",
    "rank_angles",
    "resample",
    "rescale",
    "run_experiment",
    "save_model",
    "signed",
    "singular_triplets",
    "soap",
    "spectral_norm",
    "square_centred",
    "subspace_similarity",
    "suite_error",
    "threshold",
    "train",
    "train_step",
    "verify",
]
