"""Find where a learned surrogate and its solver disagree, and train the gap away."""

from .attacks.adaptive import Adaptive
from .attacks.ball import LpBall
from .attacks.constraints import AbstractConstraint, Region
from .attacks.driver import attack
from .attacks.gradients import GradientKind
from .attacks.objectives import AbstractObjective, Discrepancy
from .attacks.result import AttackHistory, AttackResult
from .attacks.rules import AbstractRule, Add, Probe, Replace
from .error import ErrorOperator, Evaluation
from .fields.sampler import random_field
from .fields.spectra import GaussianSpectrum, LaplacianSpectrum, MaternSpectrum, PowerLawSpectrum
from .fields.transforms import rescale
from .labels import Labelled, label
from .metrics.generalisation import GeneralisationError, generalisation_error
from .models.adapted import Adapted, Affine, normalised
from .models.fno import FNO
from .models.saving import load_model, save_model
from .oracles.base import AbstractJaxOracle, AbstractOracle, AbstractTimeOracle
from .oracles.burgers import Burgers
from .oracles.etdrk4 import ETDRK4
from .oracles.function import FunctionOracle
from .oracles.grid import FourierGrid
from .oracles.spectral import AbstractSpectralPDE
from .status import Solution, Status
from .training.loop import Epoch, TrainResult, train
from .training.losses import RelativeLoss, SquaredLoss
from .training.sources import AbstractSource, Attacked, Draw, Reuse
from .training.step import Seeds, StepReport, Trainer, TrainState, train_step
