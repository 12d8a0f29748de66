"""What a kernel must move. It is in symbols, since one plan serves calls of many sizes."""

from collections.abc import Iterator

from fusewright.ir import index as ix
from fusewright.ir.code import Transfer
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, PartialReduce, Reduce, Scatter, TemplateOp
from fusewright.schedule import Fusion


def _size(node: Node) -> Index:
    return ix.product(node.shape)


def typical_bytes(node: Node, guards: Guards) -> int:
    return guards.value(_size(node)) * node.dtype.itemsize


def transfers(fusion: Fusion, guards: Guards) -> Iterator[Transfer]:
    """Each element that the kernel touches, read once or written once."""
    touched: dict[Node, Index] = dict.fromkeys(fusion.nodes, 0)
    for node in reversed(fusion.computed):
        size = _size(node)
        if isinstance(node, Scatter):  # it leaves the rest of its destination alone
            touched[node] = _size(node.args[1])
        elif node in fusion.writes or (touched[node] != size and guards.value(touched[node]) > guards.value(size)):
            touched[node] = size
        reads_all = isinstance(node, Reduce | PartialReduce | TemplateOp)
        for arg in node.args[1:] if isinstance(node, Scatter) else node.args:
            touched[arg] += _size(arg) if reads_all else touched[node]
    for node in (*fusion.reads, *fusion.writes):
        is_scattered = isinstance(node, Scatter) and node not in fusion.reads
        yield Transfer(touched[node], touched[node] if is_scattered else _size(node), node.dtype.itemsize)
