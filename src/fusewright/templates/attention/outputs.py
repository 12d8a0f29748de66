"""Follows an attention's results through their epilogues to the stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.ir import index as ix
from fusewright.ir.attention import Attention
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import cost, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node, Pad, Scatter, Slice
from fusewright.ir.scalars import Accumulator
from fusewright.schedule import Fusion
from fusewright.templates.scalars import (
    Output,
    Placement,
    Scalars,
    epilogue_placements,
    follow,
    require_safe_overwrites,
    scalars_of,
)

#: The variables of an operand's or a result's axes.
AXES = ("batch", "head", "row", "column")
#: An epilogue is unrolled over a thread's registers, so it may have at most this many instructions for an element.
_MOST_IN_EPILOGUE = 64


class _Concatenations:
    """Finds the values that are results side by side, as dQ, dK and dV are after one projection for all three."""

    def __init__(self) -> None:
        #: For each such value, the placement of each of its parts.
        self.parts: dict[Node, list[Placement]] = {}

    def follow(self, node: Node, placements: Mapping[Node, Placement]) -> Placement | None:
        found: list[Placement | None]
        if isinstance(node, Pad):
            inner, other = node.args
            if inner not in placements or (other in placements and other not in self.parts):
                return None
            own = self.parts.get(inner, [placements[inner]])
            found = [
                Placement(tuple(i + start for i, start in zip(x.at, node.starts, strict=True)), x.when) for x in own
            ]
            found += self.parts.get(other, [])
        elif self.parts.keys().isdisjoint(node.args):
            return follow(node, placements)
        else:
            whole, *others = {arg for arg in node.args if arg in placements}
            if others or isinstance(node, Slice | Scatter):
                return None
            found = [follow(node, {whole: part}) for part in self.parts[whole]]
        self.parts[node] = [part for part in found if part and not part.when]
        return found[0] if len(self.parts[node]) == len(found) else None


def _origin(result: Attention) -> Placement:
    has_splits = result.spec.split_kv > 1
    return Placement(tuple(map(ix.variable, ("split", *AXES)[not has_splits :], result.shape)))


def _source(output: Output, node: Node, results: Sequence[Attention]) -> int:
    """The number of the result from which a store's value is computed."""
    numbers = {x.number for x in toposort(scalars_of([output])) if isinstance(x, Accumulator)}
    is_per_score = any(results[number].spec.results[results[number].result].kind == "each" for number in numbers)
    if len(numbers) != 1 or output.partial or (is_per_score and node not in results):
        raise ScheduleError("an attention's epilogue starts from one result that has a row for each query or key.")
    return numbers.pop()


def outputs_of(fusion: Fusion, results: Sequence[Attention], guards: Guards) -> tuple[tuple[Output, ...], ...]:
    """Raises ScheduleError, with the reason, unless each store is an epilogue of one result."""
    first, joined = results[0], _Concatenations()
    if any((x.args, x.spec) != (first.args, first.spec) for x in results):
        raise ScheduleError("an attention's kernel computes no other attention.")
    placements = epilogue_placements(fusion, {x: _origin(x) for x in results}, "attention", joined.follow)
    scalars, found = Scalars(fusion.reads, fusion.writes, guards, results), [list[Output]() for _ in results]
    for node, buffer in fusion.writes.items():
        outputs = [scalars.output(node, buffer, part) for part in joined.parts.get(node, [placements[node]])]
        by_source = {_source(output, node, results): output for output in outputs}
        if node in joined.parts:
            stored = sum(ix.product(results[number].shape) for number in by_source)
            if len(by_source) < len(outputs) or not guards.equal(stored, ix.product(node.shape)):
                raise ScheduleError("an attention's kernel stores a concatenation only of different results.")
        for number, output in by_source.items():
            found[number].append(output)
    if any(sum(map(cost, toposort(scalars_of(outputs)))) > _MOST_IN_EPILOGUE for outputs in found):
        raise ScheduleError("it has too much arithmetic for an attention's epilogue.")
    operands = (fusion.reads[node] for node in toposort(first.args, fusion.reads) if node in fusion.reads)
    require_safe_overwrites(operands, [output for outputs in found for output in outputs], "attention")
    return tuple(map(tuple, found))
