"""Learning from the oracle's store, in a way that lets a stopped audit resume.

A guided search chooses each input from the solves before it. If a resumed audit learned from its
own earlier solves, it would choose other inputs and pay for them again. So an audit takes only the
pairs that were stored before its own first changed inputs. Run again, it finds the same pairs,
takes the same course, and the store answers every solve that it had made.
"""

import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..core import trees
from ..learning.trials import Trial
from ..oracles.ledger import Ledger, key_of
from ..oracles.paid import stored_pairs
from ..oracles.protocol import AbstractOracle
from .clean import Clean
from .record import digest


def key_for_models(key: PRNGKeyArray, clean: Clean) -> PRNGKeyArray:
    """A key that differs for other models, whose audits can thus learn from this one's solves."""
    predictions = [cases.predictions for cases in clean.cases.values()]
    return jax.random.fold_in(key, int(digest(predictions)[:7], base=16))


def stored_before(oracle: AbstractOracle, ledger: Ledger, first_round: Trial) -> Iterator[tuple]:
    """The pairs that the store had before this round, apart from those that the audit has used."""
    evaluation = first_round.evaluation
    changed = np.flatnonzero(np.any(first_round.z != 0, axis=1))
    own_keys = {key_of(trees.take(evaluation.input, row)) for row in changed}
    like = trees.take((evaluation.input, evaluation.target), 0)
    keyed: Iterable = ((key_of(pair[0]), pair) for pair in stored_pairs(oracle, like))
    for key, pair in itertools.takewhile(lambda entry: entry[0] not in own_keys, keyed):
        if ledger.find(key) is None:
            yield pair
