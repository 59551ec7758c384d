"""`train`: checks the arguments, sets up a run or resumes one, and takes it to its end."""

import os
import time
from typing import Any

import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..checking.dataset import as_outputs, solves_for_stored_pairs
from ..constraints.product import Constraints, as_constraint
from ..core.batches import sample_size
from ..core.progress import progress_bar
from ..core.sharing import find_sharing, with_sharing
from ..core.unrolling import Feedback
from ..execution.devices import Devices, as_mesh, off_other_meshes
from ..execution.tracing import trace_scope
from ..external.torch_training import trains_torch, with_trainable_weights, with_weights_loaded
from ..fitting.losses import Loss
from ..fitting.optimiser import Schedule, linear_decay, soap
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, as_oracle
from ..oracles.paid import external_solvers, keeping_solves, versions_of
from ..oracles.protocol import AbstractOracle, prepare
from . import arguments
from .account import Account
from .arguments import LEARNING_RATE as LEARNING_RATE
from .checkpoint import Checkpoint
from .history import Evaluate, TrainResult
from .limits import Limits, Spent
from .opening import opening_pairs
from .planning import goes_in_rounds
from .pool import Pool
from .rollouts import RolloutTraining, calls_to_check, check_first_steps, for_horizon
from .rounds import Rounds
from .run import Run
from .samples import SURVEYED, CleanPairs, Samples
from .sources import AbstractSource
from .step import Trainer
from .trials import TRIED, behaviour, same_labels


@trace_scope()
def train(
    model: Any,
    oracle: AbstractOracle | None,
    xs: PyTree,
    constraint: Constraints | None = None,
    *,
    key: PRNGKeyArray,
    epochs: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    horizon: int | None = None,
    feedback: Feedback = None,
    outputs: PyTree = None,
    source: AbstractSource | None = None,
    replay: int | None = None,
    loss: Loss | None = None,
    learning_rate: float | None = None,
    optimiser: optax.GradientTransformation | None = None,
    schedule: Schedule | None = None,
    batch_size: int = 16,
    attack_batch_size: int = 128,
    trainable: Any = True,
    evaluate: Evaluate | None = None,
    evaluate_every: int = 1,
    directory: str | os.PathLike | None = None,
    devices: Devices = None,
    progress: bool | str = True,
) -> TrainResult:
    """Trains a model: on the clean inputs, or, given a constraint, on attacked ones.

    ```python
    import equinox as eqx

    oracle, key = oa.FunctionOracle(jnp.sin), jax.random.key(0)
    xs = jax.random.uniform(key, (32, 1))
    model = eqx.nn.Linear(1, 1, key=key)
    base = oa.train(model, oracle, xs, key=key, epochs=20).model
    hardened = oa.train(base, oracle, xs, oa.LpBall(0.5), key=key, epochs=20)
    print(len(hardened.history), hardened.stopped_by)  # -> 20 epochs
    ```

    Where solves are scarce, or the oracle has no VJP, hardening goes *in rounds*: it chooses inputs
    as [`propose`][oracle_adv.propose] does, solves them, and trains on all pairs so far. It then
    returns the model that is best on held-out pairs, and warns if training made it worse. Solves
    are scarce if `max_solves` is below 4096, or below 8 for each input. A `source`, a `replay`, a
    `horizon` or a `Rollout` rules rounds out.

    The run ends at the first of `epochs`, `max_seconds` and `max_solves`. A failed solve never
    becomes a label: the sample is left out of that epoch, and a warning says why. The model is
    called as `model(x)`, in inference mode.

    Args:
        model: A pytree that is callable on one sample, such as an Equinox or Flax NNX module; or a
            `TorchModel`, whose trained copy is `result.model.module`.
        oracle: The solver. It may be `None` for clean training on `outputs`.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far inputs may move. The default, `None`, trains on the clean inputs.
        key: One random key, for the order of the samples and for the source.
        epochs: The most passes over `xs`. The default is 100, unless another limit is given. In
            rounds, each epoch allows one new solve for each input.
        max_seconds: The most training time, compilation included. At least one step is taken. By
            default there is no limit.
        max_solves: The most solver calls, over all samples. It needs a `constraint`. For an
            `ExternalOracle` they are the calls of your `forward`, in a `Rollout` too. With a
            `horizon` they are single steps. By default there is no limit.
        horizon: For a model and an oracle that each map a state to the next, the steps that the
            model will be rolled out for. Training then follows the model's own rollouts from `xs`
            for that long, and perturbs the states that they reach. The default loss stresses the
            errors that later steps amplify. Without a `constraint`, each loss goes through up to
            four steps instead. The result is a one-step model. By default nothing is rolled out.
        feedback: With a `horizon`, how an output makes the next state. By default it replaces the
            state, or the part of a pytree that has its names or its shape. Give `"window"` if
            axis 0 of a state holds the latest frames, of which the oracle reads the newest;
            `"channels"` if it holds the output's channels and then constant ones; or a function
            from a state and an output to the next state.
        outputs: Stored targets of `xs`, which are used where a clean input's label is needed. If
            there is an oracle, a few must pass [`check_dataset`][oracle_adv.check_dataset]. In
            rounds, their inputs are never solved, and two inputs very near them make that check.
            With a `horizon` they are only checked. By default the oracle solves the clean inputs.
        source: How attacked pairs are made. The default is `Reuse()`; `Attacked()` is the paper's.
        replay: How many earlier pairs are trained on again with each new one: by default 1 for
            `Reuse`, and otherwise 0. Raise it where solves cost far more than updates.
        loss: `loss(prediction, target)` for one sample. The default is the error of each output
            as a share of its spread, so that offsets and units do not matter.
        learning_rate: The peak rate of the default optimiser, [`soap`][oracle_adv.soap]. The
            default is 0.004. It cannot go with `optimiser`, which has a rate of its own.
        optimiser: Any Optax transformation, instead of the default, `soap`.
        schedule: A factor on the updates, as a function of the run's progress from 0 to 1. The
            default is [`linear_decay`][oracle_adv.linear_decay], or none for your own optimiser.
        batch_size: The pairs in each update. The default is 16.
        attack_batch_size: How many pairs are drawn against one model before it is updated on
            them, rounded up to a multiple of `batch_size`. The default is 128. In clean training
            too, limits are checked and checkpoints written only after this many pairs. It is also
            the size of a round, if that gives from 8 to 32 rounds.
        trainable: Which weights to train, as a filter for `equinox.partition`: a function of a
            leaf, or a prefix of the model's tree with booleans. The default is all of them.
            Of a PyTorch module, only the parameters with `requires_grad` are trained.
        evaluate: A function from the model to a mapping of names to numbers, for the history. Its
            time does not count as training time. A PyTorch module that it is given goes on
            changing, so copy one that you want to keep. By default there is none.
        evaluate_every: The epochs or rounds between calls of `evaluate`; by default 1. The final
            model is always evaluated.
        directory: Where to keep a checkpoint; by default nowhere. The same call then resumes a
            run that was killed, and returns at once for one that has finished.
        devices: The devices that share the solves and each update, such as `jax.devices()`. By
            default one device does all the work.
        progress: Whether to show a progress bar on a terminal, as by default; or the bar's title.

    Returns:
        The trained model, the history, the name of the limit that ended the run, the pairs that an
        `ExternalOracle` solved for it, and after rounds the losses on held-out pairs.
    """
    start = time.perf_counter()
    constraint = None if constraint is None else as_constraint(constraint)
    arguments.check_task(
        oracle, constraint, outputs=outputs, source=source, replay=replay, max_solves=max_solves
    )
    stored_steps = None if horizon is None else outputs
    oracle, source, replay, outputs = for_horizon(
        RolloutTraining(oracle=oracle, source=source, replay=replay, outputs=outputs),
        constraint,
        horizon=horizon,
        feedback=feedback,
        max_solves=max_solves,
    )
    arguments.check_evaluation(evaluate, evaluate_every)
    learning_rate = arguments.choose_learning_rate(learning_rate, optimiser)
    is_free_to_plan = constraint is not None and source is None and replay is None
    source = arguments.choose_source(source)
    replay = arguments.choose_replay(replay, source, constraint)
    sharing = find_sharing(model)
    model, oracle, key = off_other_meshes((with_trainable_weights(model), oracle, key))
    model = with_sharing(model, sharing)
    devices = arguments.choose_devices(devices, model)
    key = arguments.as_single_key(key)
    samples = Samples.checked(xs, constraint)
    outputs = None if outputs is None else as_outputs(outputs, samples.inputs, oracle)
    limits = arguments.choose_limits(
        samples.size,
        source,
        epochs=epochs,
        max_seconds=max_seconds,
        max_solves=max_solves,
        repeats_are_free=bool(external_solvers(oracle)),
    )
    batch_size, rows_per_step = arguments.choose_batch_sizes(
        samples.size, batch_size=batch_size, attack_batch_size=attack_batch_size
    )

    checkpoint = None if directory is None else Checkpoint(directory)
    in_rounds = is_free_to_plan and goes_in_rounds(oracle, limits, checkpoint, devices)
    if checkpoint is not None:
        checkpoint.require_arguments(
            oracle=oracle,
            version=versions_of(oracle),
            xs=samples.inputs,
            outputs=outputs,
            constraint=constraint,
            key=key,
            epochs=limits.epochs,
            max_seconds=max_seconds,
            max_solves=max_solves,
            source=source,
            replay=replay,
            loss=loss,
            learning_rate=learning_rate,
            schedule=schedule,
            batch_size=batch_size,
            attack_batch_size=rows_per_step,
            model=model,
            **({"rounds": attack_batch_size} if in_rounds else {}),
        )

    own_optimiser = optimiser is not None
    if optimiser is None:
        assert learning_rate is not None
        optimiser = soap(float(learning_rate))
        schedule = linear_decay if schedule is None else schedule
    trainer = Trainer(
        optimiser=optimiser,
        oracle=oracle,
        constraint=constraint,
        source=source,
        loss=loss,
        batch_size=batch_size,
        trainable=trainable,
        schedule=schedule,
        devices=as_mesh(devices),
    )
    state = trainer.init(model)

    title = progress if isinstance(progress, str) else "Training"
    with (
        progress_bar(title, show=bool(progress)) as show,
        keeping_solves(oracle, on_solve=lambda count: show(solves=count)) as ledger,
    ):
        account = Account(oracle, ledger, as_mesh(devices))
        if not in_rounds:
            clean = _clean_pairs(
                oracle,
                samples,
                outputs=outputs,
                stored_steps=stored_steps,
                source=source,
                limits=limits,
                account=account,
                checkpoint=checkpoint,
                devices=devices,
            )
        else:
            clean = opening_pairs(
                trainer,
                samples,
                model,
                outputs=outputs,
                limits=limits,
                account=account,
                checkpoint=checkpoint,
            )

        if trains_torch(model):  # This tests the network, before anything is learnt from it.
            prepare(as_oracle(with_weights_loaded(model)), clean.pairs.model_inputs)

        trainer = arguments.with_default_loss(trainer, model, clean.pairs, checkpoint)
        spent = Spent(
            seconds=time.perf_counter() - start,
            solves=clean.num_solves,
            setup_solves=clean.num_solves,
        )
        if checkpoint is not None:
            trials = behaviour(trainer, model, samples, clean.pairs, own_optimiser=own_optimiser)
            checkpoint.require_behaviour(trials)
        if in_rounds:
            rounds = Rounds(
                trainer,
                state,
                samples,
                clean.pairs,
                limits=limits,
                account=account,
                largest_round=attack_batch_size,
                key=key,
                evaluate=evaluate,
                evaluate_every=evaluate_every,
            )
            return rounds.finish(spent, checkpoint, show)

        _require_first_pair(trainer, model, samples, limits, spent=clean.num_solves)
        run = Run(
            trainer,
            state,
            Pool(trainer, samples, clean.pairs, rows_per_step=rows_per_step, replay=replay),
            limits=limits,
            account=account,
            spent=spent,
            key=key,
            evaluate=evaluate,
            evaluate_every=evaluate_every,
        )
        if checkpoint is not None:
            run.resume_or_save(checkpoint)
        return run.finish(checkpoint, show)


def _clean_pairs(
    oracle: AbstractOracle | None,
    samples: Samples,
    *,
    outputs: PyTree,
    stored_steps: PyTree,
    source: AbstractSource,
    limits: Limits,
    account: Account,
    checkpoint: Checkpoint | None,
    devices: Devices,
) -> CleanPairs:
    """The clean pairs that the run needs: all if it trains on their labels, and else a few.

    A run that resumes takes them from its checkpoint. It solves only the first few again, to see
    that the oracle is still the same. `stored_steps` are the outputs that were given with a
    `horizon`, which are only checked.
    """
    needs_all = samples.radii is None or source.keeps_label
    count = samples.size if needs_all else min(SURVEYED, samples.size)
    if oracle is not None:
        solves = count if outputs is None else solves_for_stored_pairs(oracle, samples.size, count)
        calls = solves * account.calls_per_solve
        if stored_steps is not None:
            calls += calls_to_check(oracle, samples.size)
        work = "the clean inputs take" if outputs is None else "checking the outputs takes"
        arguments.require_solves(limits, calls + 1, reason=f"{work} {calls}")
    if checkpoint is not None and checkpoint.exists and outputs is None:
        count = min(TRIED, count)

    with account.charging(limit=limits.max_solves) as charge:
        checks = (
            0 if stored_steps is None else check_first_steps(oracle, samples.inputs, stored_steps)
        )
        fresh = samples.label(oracle, count, outputs=outputs, devices=devices)
    num_solves = charge.or_else(checks + fresh.num_solves * account.calls_per_solve)
    if outputs is not None:
        account.remember(samples.inputs, outputs)
    if checkpoint is None or not checkpoint.exists:
        return CleanPairs(fresh.pairs, num_solves)

    saved = checkpoint.load_pairs("clean", like=fresh.pairs)
    if oracle is not None and not same_labels(saved, fresh.pairs, oracle.noise):
        raise checkpoint.refusal("the oracle's outputs differ")
    return CleanPairs(saved, num_solves)


def _require_first_pair(
    trainer: Trainer, model: Any, samples: Samples, limits: Limits, *, spent: int
) -> None:
    """Raises if, after the solves that are already spent, one draw could pass `max_solves`."""
    if limits.max_solves is None or trainer.oracle is None:
        return
    error = ErrorOperator(with_weights_loaded(model), trainer.oracle)
    solves = trainer.source.most_solves(error, sample_size(samples.inputs))
    least = spent + solves * tasks.calls_per_solve(trainer.oracle)
    arguments.require_solves(limits, least, reason=f"the first pair needs {least}")
