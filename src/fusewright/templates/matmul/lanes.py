"""Cutting a variable into vectors, and how wide an access can then be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import rewrite
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.ir import varying
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.kernel.passes.vectorize import WORD_BYTES
from fusewright.schedule.inline import map_indices
from fusewright.templates.matmul.problem import reads_in


def _assume_alignment(read: Node, name: str, width: int, guards: Guards) -> None:
    """Guards what divisibility this call has, where the variable's steps are steps of an element."""
    (address,) = read.attr.at
    for atom in (atom for x in (address, *read.attr.when) for atom in ix.atoms(x)):
        if atom.op == "%" and ix.slope(atom.args[0], name) == 1:
            guards.assume_multiple(atom.args[1], width)
    address = ix.substitute(
        guards.resolve(address), {name: width * ix.open_variable("vector") + ix.variable("lane", width)}
    )
    if ix.slope(address, "lane") == 1:
        guards.assume_multiple(ix.substitute(address, {"lane": 0}), width)


def in_vectors(roots: Sequence[Node], name: str, extent: Index, width: int, guards: Guards) -> dict[Node, Node]:
    """Each of the scalars, with `width * vector + lane` for the variable."""
    for read in reads_in(roots) if width > 1 else ():
        _assume_alignment(read, name, width, guards)
    cut = {name: width * ix.variable("vector", ix.ceil_div(guards.resolve(extent), width)) + ix.variable("lane", width)}
    return rewrite(
        roots, lambda node: fused_rounding(map_indices(node, lambda x: ix.substitute(guards.resolve(x), cut)))
    )


def is_uniform(node: Node) -> bool:
    """Whether all lanes have the same."""
    return not varying([node], "lane")


def piece(read: Node, width: int) -> int:
    """How many lanes one access can serve; 0 if that is less than a word."""
    buffer, (address,), when = read.attr
    if width > 1 and (ix.slope(address, "lane") != 1 or "lane" in ix.names(*when) or varying(read.args, "lane")):
        return 0
    aligned = min(buffer.alignment, VECTOR_BYTES) // read.dtype.itemsize
    count = math.gcd(width, aligned, ix.content(ix.substitute(address, {"lane": 0})))
    return count if count * read.dtype.itemsize >= WORD_BYTES and read.dtype.kind != "t" else 0
