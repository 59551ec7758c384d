"""What `attack` and `train` add to their own model and oracle calls, and their time to compile.

    python benchmarks/overhead.py

The bare loops make the same calls in the same chunks and on the same cores, with no constraint,
status or bookkeeping.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from timing import print_header, print_row, race

import oracle_adv as oa
from oracle_adv.core import trees
from oracle_adv.execution.chunks import default_chunk_size
from oracle_adv.execution.cores import count_workers, run_each

KEY = jax.random.key(2027)


def measure(title, problem, count, steps):
    oracle, xs = problem.oracle, problem.sample(KEY, count)
    model = problem.make_model(KEY, oa.label(oracle, xs))
    chunk = default_chunk_size(xs)
    # The steps of a solve follow its input, so both sides stay close to the clean inputs.
    small = problem.constraint if problem.name == "darcy" else oa.LpBall(1e-3)

    def loss(x, model):
        model_input, target = oracle.split(x, oracle(x))
        return jnp.sum((model(model_input) - target) ** 2)

    def in_chunks(program, xs):
        parts = jax.device_get(xs).reshape(-1, chunk, *xs.shape[1:])
        results = [None] * len(parts)

        def run(index):
            results[index] = jax.device_get(program(model, parts[index]))

        run_each(run, len(parts), count_workers())
        return trees.concatenate(results)

    @eqx.filter_jit
    def bare_attack(model, xs):
        def step(_, x):
            return x + 1e-12 * jax.grad(loss)(x, model)

        return jax.vmap(lambda x: jax.lax.fori_loop(0, steps, step, x))(xs)

    first, times = race(
        {
            "ours": lambda: oa.attack(model, oracle, xs, small, key=KEY, steps=steps),
            "bare": lambda: in_chunks(bare_attack, xs),
        },
        rounds=7,
    )
    report(f"{title}, attack", first, times)

    count = 128  # What `train` draws in one step.
    xs = problem.sample(KEY, count)
    optimiser, size = optax.adamw(1e-9), problem.batch_size
    trainer = oa.Trainer(optimiser, oracle, small, batch_size=size)
    state, radii = trainer.init(model), jnp.full(count, small.radius, xs.dtype)
    seeds = oa.Seeds(xs, radii, trainer.init_memory(xs, radii), jax.random.split(KEY, count))

    @eqx.filter_jit
    def bare_draw(model, xs):
        def with_pair(x):
            pair = oracle.split(x, oracle(x))
            return jnp.sum((model(pair[0]) - pair[1]) ** 2), pair

        return jax.vmap(jax.grad(with_pair, has_aux=True))(xs)

    @jax.jit
    def bare_updates(model, pairs):
        def update(carry, pair):
            def loss(model):
                return jnp.mean((jax.vmap(model)(pair[0]) - pair[1]) ** 2)

            updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        pairs = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), pairs)
        return jax.lax.scan(update, (model, optimiser.init(model)), pairs)

    contenders = {
        "ours": lambda: oa.train_step(trainer, state, seeds),
        "bare": lambda: bare_updates(model, in_chunks(bare_draw, xs)[1]),
    }
    report(f"{title}, train_step", *race(contenders, rounds=9))


def report(title, first, times):
    cells = (f"{1e3 * times[name]:.0f}" for name in ("ours", "bare"))
    extra = times["ours"] / times["bare"] - 1
    print_row(title, *cells, f"{extra:+.0%}", f"{first['ours'] - times['ours']:.1f}")


if __name__ == "__main__":
    print_header("Work", "ms", "Bare, ms", "On top", "First call's extra, s")
    measure("Burgers 256", oa.burgers_problem(), count=32, steps=20)
    measure("Burgers 1024", oa.burgers_problem("paper"), count=16, steps=20)
    measure("Darcy 33", oa.darcy_problem(), count=32, steps=20)
    measure("Darcy 85", oa.darcy_problem("paper"), count=8, steps=20)
    measure("Navier-Stokes 32", oa.navier_stokes_problem(), count=16, steps=20)
