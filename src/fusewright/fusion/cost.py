"""What a kernel must move and multiply. It is in symbols, since one plan serves calls of many sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fusewright.ir import index as ix
from fusewright.ir.attention import Attention
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, Transfer
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Matmul, Node, PartialReduce, Reduce, Scatter
from fusewright.schedule import Fusion
from fusewright.templates.interface import Configured


def _size(node: Node) -> Index:
    return ix.product(node.shape)


def typical_bytes(node: Node, guards: Guards) -> int:
    return guards.value(_size(node)) * node.dtype.itemsize


def _transfers(fusion: Fusion, guards: Guards) -> Iterator[Transfer]:
    """Each element that the kernel touches, read once or written once."""
    touched: dict[Node, Index] = dict.fromkeys(fusion.nodes, 0)
    for node in reversed(fusion.nodes):
        if node in fusion.reads:
            continue
        size = _size(node)
        if isinstance(node, Scatter):  # it leaves the rest of its destination alone
            touched[node] = _size(node.args[1])
        elif node in fusion.writes or (touched[node] != size and guards.value(touched[node]) > guards.value(size)):
            touched[node] = size
        for arg in node.args[1:] if isinstance(node, Scatter) else node.args:
            touched[arg] += (
                _size(arg) if isinstance(node, Reduce | Matmul | PartialReduce | Attention) else touched[node]
            )
    for node in (*fusion.reads, *fusion.writes):
        is_scattered = isinstance(node, Scatter) and node not in fusion.reads
        yield Transfer(touched[node], touched[node] if is_scattered else _size(node), node.dtype.itemsize)


def of_fusions(fusions: Iterable[tuple[Fusion, Guards]]) -> Cost:
    return Cost(tuple(transfer for pair in fusions for transfer in _transfers(*pair)))


def of_buffers(buffers: Iterable[Buffer]) -> Cost:
    return Cost(tuple(Transfer(buffer.size, buffer.size, buffer.dtype.itemsize) for buffer in buffers))


def of_template(fusion: Fusion, template: Configured) -> Cost:
    return Cost(tuple(_transfers(fusion, template.guards)), *template.work)
