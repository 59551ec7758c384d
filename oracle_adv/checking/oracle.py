"""`check_oracle`: tests of a solver's determinism and derivatives, with likely causes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.arguments import check_positive, check_type
from ..core.keys import as_key
from ..core.status import Status
from ..execution.chunks import map_samples
from ..oracles.calls import checked_jvp, checked_solve, checked_vjp
from ..oracles.protocol import AbstractOracle
from .taylor import Remainder, likely_cause, relative_gap

Flat = Float[np.ndarray, " size"]
_UNDECIDED = "Undecided"


@dataclasses.dataclass(frozen=True)
class Check:
    """The outcome of one test.

    Attributes:
        name: `"solve"`, `"shapes"`, `"determinism"`, `"linearity"`, `"dot product"` or `"taylor"`.
        passed: `None` if the test does not apply to this oracle, or cannot decide at this input.
        detail: What was measured and, on failure, the likely cause.
    """

    name: str
    passed: bool | None
    detail: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        return f"{self.name:<12} {verdict:<8} {self.detail}"


@dataclasses.dataclass(frozen=True)
class OracleCheck:
    """What `check_oracle` found. Print it for the full list.

    Attributes:
        checks: One for each test.
        num_solves: The solver calls that they took.
    """

    checks: tuple[Check, ...]
    num_solves: int

    @property
    def failures(self) -> tuple[Check, ...]:
        """The tests that failed."""
        return tuple(check for check in self.checks if check.passed is False)

    @property
    def ok(self) -> bool:
        """Whether none failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.checks))


def check_oracle(
    oracle: AbstractOracle,
    x: PyTree,
    *,
    key: PRNGKeyArray,
    tolerance: float | None = None,
    only: Sequence[str] | None = None,
    quiet: bool = False,
) -> OracleCheck:
    """Tests a solver and its derivatives at one input, and prints what failed and why.

    It takes about 45 solves in float32 and 60 in float64 for each leaf of the input, and twice
    that for a field with entries near zero.

    Args:
        oracle: The solver.
        x: One typical input, with no batch axis.
        key: For the directions.
        tolerance: The relative error that a derivative may have. The default is 2e-3 in float32
            and 1e-5 in float64, or 100 times the oracle's `noise` if that is more.
        only: The names of the tests to run, instead of all.
        quiet: Whether to print nothing.
    """
    check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    only = [only] if isinstance(only, str) else only
    if unknown := set(only or ()) - {"solve", *TESTS}:
        raise ValueError(f"`only` names {unknown.pop()!r}, but the tests are {list(TESTS)}.")
    if any(a.dtype.itemsize < 4 for a in jax.tree.leaves(trees.as_floats(x, "x"))):
        raise TypeError(
            "Half precision is too coarse to test a derivative in. Pass `x` as float32."
        )
    bench = _Bench(oracle, oracle.accept(x), as_key(key), tolerance)
    checks = []
    for name, test in {"solve": _Bench.solves, **TESTS}.items():
        if only is None or name in ("solve", "shapes", *only):
            checks.append(Check(name, *test(bench)))
            if name in ("solve", "shapes") and checks[-1].passed is False:
                break  # The others need these.
    report = OracleCheck(tuple(checks), bench.num_solves)
    for check in checks:
        if not quiet and (check.passed is False or check.detail.startswith(_UNDECIDED)):
            print(check)
    return report


def _flat(tree: PyTree) -> Flat:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)


def _shaped(flat: Flat, like: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    return structure.unflatten([p.reshape(leaf.shape).astype(leaf.dtype) for p, leaf in pairs])


Verdict = tuple[bool | None, str]


class _Bench:
    """One oracle at one input, on flat float64 vectors, with the work that the tests share."""

    def __init__(
        self, oracle: AbstractOracle, x: PyTree[Array], key: PRNGKeyArray, tolerance: float | None
    ):
        self.oracle, self.x, self.num_solves = oracle, x, 1
        self.solution = checked_solve(oracle, x)
        self.y = _flat(self.solution.value)
        leaves = jax.tree.leaves((x, self.solution.value))
        self.eps = max(float(np.finfo(a.dtype).eps) for a in leaves if a.dtype.kind == "f")
        self.single = self.eps > 1e-10
        self.tolerance = tolerance or max(2e-3 if self.single else 1e-5, 100 * oracle.noise)

        # Each leaf gets directions and weights of its own size, so that a small one is not lost.
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        sizes = jax.tree.map(
            lambda a: np.full(a.shape, np.abs(_flat(a)).max() or 1), self.solution.value
        )
        self.weights = rng.normal(size=(4, self.y.size)) / _flat(sizes)
        self.directions, start = {}, 0
        for path, leaf in jax.tree.leaves_with_path(x):
            for title, size in _sizes(leaf).items():
                pair = np.zeros((2, _flat(x).size))
                pair[:, start : start + leaf.size] = [
                    np.ravel(size * _pattern(leaf.shape, rng)) for _ in pair
                ]
                self.directions[f"{title}x{jax.tree_util.keystr(path)}"] = pair
            start += leaf.size
        self.all_directions = sum(self.directions.values(), np.zeros(()))
        # What rounding alone does to the slopes <w, J v>.
        self.rounding = self.eps * float(np.linalg.norm(self.weights * self.y))

    @functools.cached_property
    def pullback(self) -> Callable:
        self.num_solves += 1
        return checked_vjp(self.oracle, self.x)[1]

    def backward(self, w: Flat) -> Flat:
        return _flat(self.pullback(_shaped(w, self.solution.value)).value)

    def forward(self, v: Flat) -> Flat:
        self.num_solves += 1
        return _flat(checked_jvp(self.oracle, self.x, _shaped(v, self.x))[1].value)

    def solve_all(self, changes: Float[np.ndarray, "count size"]) -> np.ndarray:
        points = [_shaped(_flat(self.x) + change, self.x) for change in changes]
        batch = jax.tree.map(lambda *a: np.stack(a), *points)
        values = map_samples(checked_solve, self.oracle, batch, chunk_size=4).value
        self.num_solves += len(points)
        return np.stack([_flat(trees.take(jax.device_get(values), i)) for i in range(len(points))])

    def claims(self, vs: np.ndarray) -> dict[str, np.ndarray]:
        """<w, J v> for each v and w, by each kind of derivative that the oracle has."""
        claims = {}
        if self.oracle.has_vjp:
            claims["VJP"] = vs @ self.pulled.T
        if self.oracle.has_jvp:
            claims["JVP"] = np.stack([self.forward(v) for v in vs]) @ self.weights.T
        return claims

    @functools.cached_property
    def pulled(self) -> np.ndarray:
        return np.stack([self.backward(w) for w in self.weights])

    def transposed(self, kind: str, vs: np.ndarray) -> np.ndarray | None:
        """What that claim would be, if the derivative were read as its own transpose."""
        if vs.shape[1] != self.y.size:
            return None
        if kind == "VJP":
            return np.stack([self.backward(v) for v in vs]) @ self.weights.T
        return vs @ np.stack([self.forward(w) for w in self.weights]).T

    def solves(self) -> Verdict:
        status = Status(int(self.solution.status))
        if status == Status.OK:
            return True, f"The output has shape {trees.shapes(self.solution.value)}."
        return False, f"{status.name}. {self.oracle.advice(self.x, status)}".strip()

    def shapes(self) -> Verdict:
        value, derivatives = self.solution.value, {}
        if self.oracle.has_vjp:
            try:
                derivatives["VJP"] = self.pullback(_shaped(self.weights[0], value)), self.x
            except ValueError as error:
                return False, f"It claims a VJP, but has none: pass `vjp=False`. JAX says: {error}"
        if self.oracle.has_jvp:
            self.num_solves += 1
            v = _shaped(self.all_directions[0], self.x)
            try:
                derivatives["JVP"] = checked_jvp(self.oracle, self.x, v)[1], value
            except TypeError as error:
                return False, f"It claims a JVP, but has none: pass `jvp=False`. JAX says: {error}"
        for kind, (derivative, like) in derivatives.items():
            if (shape := trees.shapes(derivative.value)) != trees.shapes(like):
                return False, f"The {kind} has shape {shape}, but needs {trees.shapes(like)}."
            if status := Status(int(derivative.status)):
                advice = self.oracle.advice(self.x, status)
                return False, f"The {kind} failed with {status.name}. {advice}".strip()
        if not derivatives:
            return None, "It has no derivatives."
        return True, f"{' and '.join(derivatives)}: finite, and of the right shape."

    def determinism(self) -> Verdict:
        """The same input again, in a batch, after another."""
        nothing = np.zeros_like(self.all_directions[0])
        again = self.solve_all(np.stack([1e-2 * self.all_directions[0], nothing]))[1]
        gap = relative_gap(again, self.y)
        if gap <= max(self.tolerance / 4, 10 * self.oracle.noise):
            return True, f"A second solve differs by {gap:.1e}."
        return False, (
            f"A second solve differs by {gap:.1e}. The solver is random, keeps state between "
            "calls, or mixes the samples of a batch. If this is its tolerance, give it as `noise`."
        )

    def linearity(self) -> Verdict:
        maps = {}
        if self.oracle.has_vjp:
            maps["VJP"] = (
                self.backward,
                self.weights[:2],
                self.rounding / (np.abs(_flat(self.x)).max() or 1),
            )
        if self.oracle.has_jvp:
            maps["JVP"] = self.forward, self.all_directions, self.eps * np.linalg.norm(self.y)
        worst = 0.0
        for kind, (apply, (a, b), rounding) in maps.items():
            first = apply(a)
            gaps = {
                "is not additive. It may overwrite its arguments, or swap them.": (
                    relative_gap(apply(2 * a - 3 * b), 2 * first - 3 * apply(b), 20 * rounding)
                ),
                "changes when its vector is scaled by 1e-10. It may use an absolute tolerance.": (
                    relative_gap(1e10 * apply(1e-10 * a), first, 20 * rounding)
                ),
                "of zero is not zero. It may divide by the vector's norm.": (
                    float(np.any(apply(0 * a) != 0))
                ),
            }
            for cause, gap in gaps.items():
                if not gap <= self.tolerance:
                    return False, f"The {kind} {cause} The relative gap is {gap:.1e}."
            worst = max(worst, *gaps.values())
        return (True, f"Within {worst:.1e}.") if maps else (None, "It has no derivatives.")

    def dot_product(self) -> Verdict:
        if not (self.oracle.has_vjp and self.oracle.has_jvp):
            return None, "It needs both a VJP and a JVP."
        claims = self.claims(self.all_directions)
        gap = relative_gap(claims["VJP"], claims["JVP"], self.rounding)
        detail = f"<J^T w, v> and <w, J v> differ by {gap:.1e}."
        if gap <= self.tolerance:
            return True, detail
        cause = likely_cause(
            claims["VJP"], claims["JVP"], self.transposed("VJP", self.all_directions)
        )
        return False, f"{detail} Against the JVP, the VJP {cause}"

    def taylor(self) -> Verdict:
        if not self.oracle.exact_derivatives or self.oracle.detaches:
            return None, "Its derivatives are borrowed or detached, so they are not meant to match."
        if not (self.oracle.has_vjp or self.oracle.has_jvp):
            return None, "It has no derivatives."
        steps = 0.4 / 4.0 ** np.arange(8 if self.single else 12)
        details, decided = [], False
        for leaf, vs in self.directions.items():
            changes = np.einsum("s,h,vn->shvn", [1, -1], steps, vs)
            rises = (self.solve_all(changes.reshape(-1, vs.shape[1])) - self.y) @ self.weights.T
            ahead, behind = rises.reshape(*changes.shape[:3], -1)
            remainder = Remainder(steps, ahead, behind, self.rounding / 2)
            for kind, claim in self.claims(vs).items():
                if (verdict := remainder.verdict(claim, self.tolerance)) is None:
                    details.append(f"{kind} in {leaf}: undecided.")
                    continue
                gap, decided = relative_gap(claim, remainder.slope), True
                details.append(f"{kind} in {leaf}: {remainder.order(claim)}, off by {gap:.1e}.")
                if not verdict:
                    cause = likely_cause(claim, remainder.slope, self.transposed(kind, vs))
                    return False, f"{details[-1]} The remainder should be of order 2. It {cause}"
        if decided:
            return True, " ".join(details)
        return None, (
            f"{_UNDECIDED}: finite differences give no clear slope at this input. The solver is "
            "flat, noisy or failing near it, or rounding hides its change. Try another, or float64."
        )


def _sizes(leaf: Array) -> dict[str, np.ndarray]:
    """How far each entry moves: in proportion, which keeps signs and mixed units."""
    size = np.abs(np.asarray(leaf, np.float64))
    if not size.any():
        return {"": np.ones_like(size)}
    small = size < 0.01 * size.max() if size.size > 16 else size == 0
    others = {"the small entries of ": 0.1 * size.max() * small} if small.mean() > 0.05 else {}
    return {"": size} | others


def _pattern(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    noise = rng.uniform(-1, 1, shape) + rng.choice([-0.5, 0.5])
    for axis, n in enumerate(shape):  # Solvers damp noise, so add a long wave.
        wave = np.sin(2 * np.pi * (np.arange(n) / n + rng.uniform()))
        noise = noise + np.expand_dims(wave, tuple(a for a in range(len(shape)) if a != axis))
    return noise / (1 + len(shape))


TESTS: dict[str, Callable[[_Bench], Verdict]] = {
    "shapes": _Bench.shapes,
    "determinism": _Bench.determinism,
    "linearity": _Bench.linearity,
    "dot product": _Bench.dot_product,
    "taylor": _Bench.taylor,
}
