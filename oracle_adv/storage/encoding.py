"""A pytree of NumPy arrays as a description and raw bytes, which are read without running code."""

import functools
import hashlib
import json
import math
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

_PLAIN_TYPES = {"builtins:dict": dict, "builtins:list": list, "builtins:tuple": tuple}


class Encoded(NamedTuple):
    """One pytree.

    Attributes:
        layout: Its containers, and the dtype and the shape of each leaf, as JSON.
        data: The bytes of its leaves, one after another, each in C order.
    """

    layout: str
    data: bytes

    def digest(self) -> bytes:
        """A hash that two trees share only if their layouts and all their bits agree."""
        return hashlib.sha256(self.layout.encode() + b"\0" + self.data).digest()


class Leaf(NamedTuple):
    """Where one array lies in the bytes of a tree, and its path, such as `("flow", "u")`."""

    path: tuple[str, ...]
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def read(self, data: bytes) -> np.ndarray:
        """The array, as a read-only view of the bytes."""
        count = math.prod(self.shape)
        return np.frombuffer(data, self.dtype, count, self.offset).reshape(self.shape)


class UnknownContainer(LookupError):
    """A layout names a class whose instances cannot be made from the layout alone."""


def encode(tree: PyTree) -> Encoded:
    """Describes a tree, and joins the bytes of its leaves."""
    tree = jax.tree.map(np.asarray, tree)
    layout = json.dumps(_describe(tree), separators=(",", ":"))
    return Encoded(layout, b"".join(leaf.tobytes() for leaf in jax.tree.leaves(tree)))


def decode(encoded: Encoded, structure: Any = None) -> PyTree[np.ndarray]:
    """The tree again, in the containers of this `PyTreeDef`, or else in those of `structure_of`."""
    structure = structure_of(encoded.layout) if structure is None else structure
    return structure.unflatten(leaf.read(encoded.data).copy() for leaf in leaves_of(encoded.layout))


@functools.lru_cache(maxsize=64)
def leaves_of(layout: str) -> tuple[Leaf, ...]:
    """The arrays of a layout, in the order in which JAX flattens the tree."""
    leaves: list[Leaf] = []
    offset = 0

    def visit(node: dict[str, Any], path: tuple[str, ...]) -> None:
        nonlocal offset
        if "dtype" in node:
            leaf = Leaf(path, np.dtype(node["dtype"]), tuple(node["shape"]), offset)
            leaves.append(leaf)
            offset += leaf.dtype.itemsize * math.prod(leaf.shape)
        for key, child in node.get("children", ()):
            visit(child, (*path, str(key)))

    visit(json.loads(layout), ())
    return tuple(leaves)


def structure_of(layout: str) -> Any:
    """The `PyTreeDef` of a layout. It raises `UnknownContainer` if that cannot be rebuilt."""
    return jax.tree.structure(_skeleton(json.loads(layout)))


def _describe(node: Any) -> dict[str, Any]:
    if isinstance(node, np.ndarray):
        return {"dtype": _dtype_name(node.dtype), "shape": node.shape}
    if node is None:
        return {}
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    described: dict[str, Any] = {
        "type": f"{type(node).__module__}:{type(node).__qualname__}",
        "children": [(_key_of(key), _describe(child)) for (key,), child in children],
    }
    if not isinstance(node, tuple) and type(node) not in _PLAIN_TYPES.values():
        # Two instances of a user's class may differ in nothing but their static fields.
        described["static"] = repr(structure.node_data())
    return described


def _dtype_name(dtype: np.dtype) -> str:
    # A code such as "<f4" includes the byte order, but JAX's own dtypes have only their names.
    name = dtype.name if dtype.kind == "V" else dtype.str
    if dtype.hasobject or dtype.fields is not None:
        raise TypeError(f"Only plain arrays can be stored, but one has dtype {dtype}.")
    return name


def _key_of(key: Any) -> str | int:
    if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, int):
        return key.key
    return jax.tree_util.keystr((key,), simple=True)


def _skeleton(node: dict[str, Any]) -> PyTree:
    """A tree with this layout's containers, and zero for each leaf."""
    if "type" not in node:
        return 0 if "dtype" in node else None
    children = {key: _skeleton(child) for key, child in node["children"]}
    container = _PLAIN_TYPES.get(node["type"])
    if container is dict:
        return children
    if container is not None:
        return container(children.values())
    return tuple.__new__(_named_tuple(node["type"], fields=tuple(children)), children.values())


def _named_tuple(name: str, fields: tuple[str, ...]) -> type[tuple]:
    """Finds a named tuple among the modules that are loaded. A file never makes us import one."""
    module, _, qualified_name = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if not is_tuple or getattr(found, "_fields", None) != fields:
        raise UnknownContainer(name)
    return found
