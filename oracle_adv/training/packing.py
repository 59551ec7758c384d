"""A run's ledger as two tensors of bytes, for its checkpoint.

A run that resumes must know which inputs it has already paid for. Otherwise it would count them
again, and so take another course than it did before.
"""

import contextlib
import json

import jax
import numpy as np
from jaxtyping import PyTree, UInt8

from ..oracles.ledger import Ledger, key_of
from ..storage.encoding import Encoded, UnknownContainer, decode, encode
from ..storage.solves import Failed, Solved

Packed = dict[str, UInt8[np.ndarray, " bytes"]]


def pack_solves(ledger: Ledger) -> Packed | None:
    """`data` joins the bytes of all inputs and outputs, and `index` is JSON that describes them."""
    layouts: dict[str, int] = {}
    data = bytearray()

    def append(tree: PyTree[np.ndarray]) -> tuple[int, int, int]:
        encoded, start = encode(tree), len(data)
        data.extend(encoded.data)
        return layouts.setdefault(encoded.layout, len(layouts)), start, len(data)

    solves = [
        (append(x), append(outcome.output) if isinstance(outcome, Solved) else outcome.cause)
        for x, outcome in ledger.entries()
    ]
    if not solves:
        return None
    index = {"layouts": list(layouts), "solves": solves, "num_dropped": ledger.num_dropped}
    return {
        "index": np.frombuffer(json.dumps(index).encode(), np.uint8),
        "data": np.frombuffer(data, np.uint8),
    }


def unpack_solves(packed: Packed, ledger: Ledger) -> None:
    """Adds the solves to a ledger, whose own entries show which containers to put arrays in."""
    index = json.loads(packed["index"].tobytes())
    examples = [x for x, _ in ledger.entries()]
    examples += [outcome.output for _, outcome in ledger.entries() if isinstance(outcome, Solved)]
    structures = {encode(tree).layout: jax.tree.structure(tree) for tree in examples}

    def read(number: int, start: int, end: int) -> PyTree[np.ndarray]:
        layout = index["layouts"][number]
        return decode(Encoded(layout, packed["data"][start:end].tobytes()), structures.get(layout))

    ledger.num_dropped += index["num_dropped"]
    for place, result in index["solves"]:
        with contextlib.suppress(UnknownContainer):  # Such a solve is made again if it is needed.
            x = read(*place)
            outcome = Failed(result) if isinstance(result, str) else Solved(read(*result))
            ledger.add(key_of(x), x, outcome)
