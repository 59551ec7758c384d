"""Auto-PGD (Croce and Hein, 2020) as a step rule, for comparison with the default."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import oracle_adv as oa


def pick(condition, if_true, if_false):
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


class APGD(oa.AbstractRule):
    """Momentum steps, whose size halves at checkpoints where progress has stalled."""

    returns_best = True

    def init(self, region, steps):
        # At each checkpoint, the number of steps since the one before.
        windows, last, share, gap = np.zeros(steps + 1), 0, 0.22, 0.22
        while (index := math.ceil(share * steps)) <= steps:
            windows[index] += index - last
            gap = max(gap - 0.03, 0.06)
            last, share = index, share + gap
        zero = jnp.zeros_like(region.radius)
        start = oa.Probe(region.origin, zero - jnp.inf, region.origin, zero)
        return {
            "windows": jnp.asarray(windows, zero.dtype),
            "count": jnp.array(0),
            "size": 2 * region.radius,
            "best": start,
            "previous": start,
            "gains": zero,
            "best_then": start.value,
            "halved": jnp.array(True),
        }

    def step(self, region, probe, state, key):
        best = pick(probe.value > state["best"].value, probe, state["best"])
        gains = state["gains"] + (probe.value > state["previous"].value)
        window = state["windows"][state["count"]]
        stuck = ~state["halved"] & (best.value == state["best_then"])
        halve = (window > 0) & ((gains < 0.75 * window) | stuck)
        size, here = jnp.where(halve, state["size"] / 2, state["size"]), pick(halve, best, probe)
        plain = region.move(here.z, here.gradient, size)
        blended = here.z + 0.75 * (plain - here.z) + 0.25 * (here.z - state["previous"].z)
        tally = {"gains": gains, "best_then": state["best_then"], "halved": state["halved"]}
        tally = pick(
            window > 0, {"gains": 0 * gains, "best_then": best.value, "halved": halve}, tally
        )
        moved = {"count": state["count"] + 1, "size": size, "best": best, "previous": here}
        return jnp.where(halve | (state["count"] == 0), plain, blended), state | moved | tally
