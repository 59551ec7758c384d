"""The solves that were made early to learn the shape of the output, kept until their turn."""

import jax

from ..oracles.ledger import Outcome
from ..oracles.memory import Sample
from .failures import input_digest
from .states import States


class SolvedAhead:
    """Each of these solves serves one request. They lapse when no device has had a use for any."""

    def __init__(self, *, is_repeat: bool = False):
        self.outcomes: dict[bytes, Outcome] = {}
        self.states: States = {}
        self._is_repeat = is_repeat
        self._batches_without_use = 0

    def take(
        self, inputs: list[Sample], states: States | None, *, is_repeat: bool
    ) -> dict[int, Outcome]:
        """The outcomes for those inputs that it has, by index. Their states go into `states`.

        Inside `solving_again`, which `is_repeat` says, an outcome from outside it does not serve.
        """
        if not self.outcomes or is_repeat != self._is_repeat:
            return {}
        found = {}
        for index, digest in enumerate(map(input_digest, inputs)):
            if digest in self.outcomes:
                found[index], saved = self.outcomes.pop(digest), self.states.pop(digest, None)
                if states is not None and saved is not None:
                    states[digest] = saved
        self._batches_without_use = 0 if found else self._batches_without_use + 1
        if self._batches_without_use >= jax.local_device_count():
            self.outcomes, self.states = {}, {}
        return found
