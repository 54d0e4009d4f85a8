"""A program's code and weights as JSON, for its file. Each array goes into `arrays`, and its name into the JSON."""

import dataclasses

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from sneppx_jax._core.sealed_files import Arrays, Format, Json
from sneppx_jax.npe.instruction import Constant, Immediate, Instruction
from sneppx_jax.ops import ConvGeometry

FORMAT = Format("sx.npe", version=1)


def from_instruction(instruction: Instruction, arrays: Arrays) -> Json:
    """The opcode goes by its name, so that the file does not depend on their order."""
    imm = _from_immediate(instruction.imm, arrays)
    return {"opcode": instruction.opcode.name, "dst": instruction.dst, "srcs": instruction.srcs, "imm": imm}


def to_instruction(stored: Json, arrays: Arrays) -> Instruction:
    return Instruction(stored["opcode"], stored["dst"], stored["srcs"], _to_immediate(stored["imm"], arrays))


def from_weights(tree: PyTree[ArrayLike], arrays: Arrays) -> Json:
    """Making a container of another class would run its code, so it becomes a dict that gives the same paths."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return _from_array(tree, arrays)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    subtrees = [from_weights(child, arrays) for _, child in children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: subtrees}
    keys = [_dict_key(path) for path, _ in children]
    return {"dict": list(zip(keys, subtrees, strict=True))}


def to_weights(stored: Json, arrays: Arrays) -> PyTree[jax.Array]:
    match stored:
        case None:
            return None
        case {"array": name}:
            return jax.device_put(arrays[name])
        case {"list": subtrees}:
            return [to_weights(subtree, arrays) for subtree in subtrees]
        case {"tuple": subtrees}:
            return tuple(to_weights(subtree, arrays) for subtree in subtrees)
        case {"dict": items}:
            return {key: to_weights(subtree, arrays) for key, subtree in items}
    raise ValueError(f"{stored!r:.60} is no array, list, tuple or dict of weights")


def _dict_key(path: jax.tree_util.KeyPath) -> int | str:
    """An integer stays one. Any other key becomes the text that LOAD knows it by."""
    (entry,) = path
    if isinstance(entry, jax.tree_util.DictKey) and type(entry.key) is int:
        return entry.key
    return jax.tree_util.keystr(path, simple=True)


def _from_array(array: ArrayLike, arrays: Arrays) -> Json:
    name = f"arrays/{len(arrays)}"
    arrays[name] = np.asarray(array)
    return {"array": name}


def _from_immediate(imm: Immediate, arrays: Arrays) -> Json:
    match imm:
        case np.generic():
            return imm.item()
        case None | int() | float() | str():
            return imm
        case tuple():
            return [_from_immediate(entry, arrays) for entry in imm]
        case Constant():
            return _from_array(imm.value, arrays)
        case ConvGeometry():
            return {"geometry": {name: int(size) for name, size in dataclasses.asdict(imm).items()}}
    raise TypeError(f"a file cannot hold the immediate {imm!r}")


def _to_immediate(stored: Json, arrays: Arrays) -> Immediate:
    match stored:
        case list():
            return tuple(_to_immediate(entry, arrays) for entry in stored)
        case {"array": name}:
            return Constant.of(arrays[name])
        case {"geometry": sizes}:
            return ConvGeometry(**sizes)
        case dict():
            raise ValueError(f"{stored!r:.60} is not an immediate of this sneppx-jax")
    return stored
