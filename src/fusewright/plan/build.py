"""The planner's steps, in order."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.autoschedule import autoschedule
from fusewright.codegen import generate
from fusewright.ir import index as ix
from fusewright.ir.graph import VIEWS, Graph, Node
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.lower import lower
from fusewright.plan.partition import Group, Partition
from fusewright.plan.plan import Kernel, Plan
from fusewright.plan.prepare import resolve_extents, split_reductions
from fusewright.plan.storage import assign_storage
from fusewright.runtime.executable import Executable, Launch, Signature
from fusewright.schedule import Fusion


def _traffic(fusion: Fusion, guards: Guards) -> int:
    """Each element that the kernel touches, read once or written once."""

    def size(node: Node) -> int:
        return guards.value(ix.product(node.shape))

    touched = dict.fromkeys(fusion.nodes, 0)
    for node in reversed(fusion.nodes):
        touched[node] = size(node) if node in fusion.writes else min(touched[node], size(node))
        if node in fusion.reads:
            continue
        if node.op == "scatter":  # it leaves the rest of its destination alone
            touched[node] = size(node.args[1])
        for arg in node.args[1:] if node.op == "scatter" else node.args:
            touched[arg] += size(arg) if node.op == "reduce" else touched[node]
    return sum(touched[node] * node.dtype.itemsize for node in (*fusion.reads, *fusion.writes))


def _boundaries(group: Group, partition: Partition, earlier: Sequence[Group]) -> tuple[str, ...]:
    reasons = {partition.group_of[root]: reason for root, reason in group.apart.items()}
    reasons = dict.fromkeys(partition.before(group), "it must have finished first.") | reasons
    found = tuple(
        f"apart from kernel {earlier.index(other)}: {why}" for other, why in reasons.items() if other in earlier
    )
    return found or (("apart from the earlier kernels: they share no data.",) if earlier else ())


def build_plan(graph: Graph, guards: Guards, target: Target, signature: Signature, row_major: bool = False) -> Plan:
    """`guards` gains what the plan assumes. With `row_major`, every output is laid out so."""
    graph = resolve_extents(graph, guards)
    storage = assign_storage(split_reductions(graph, guards, target), guards, target, row_major)
    partition = Partition(storage, guards, target)
    groups = partition.groups()
    fusions = [partition.fusion(group.roots) for group in groups]
    schedules = [
        group.scheduled or autoschedule(fusion, guards, target) for group, fusion in zip(groups, fusions, strict=True)
    ]
    kernels, launches = [], []
    for position, (fusion, (verified, assumed, pattern)) in enumerate(zip(fusions, schedules, strict=True)):
        guards.adopt(assumed)
        inner = [node for node in fusion.nodes if node not in fusion.reads and node.args and node.op not in VIEWS]
        ops = tuple(dict.fromkeys(storage.labels[node] for node in inner if node in storage.labels)) or ("copy",)
        code = generate(lower(verified), "_".join(["fused", *ops[:4]]))
        work = max((ix.product(placed.stage.axes.values()) for placed in verified.stages), key=guards.value)
        launches.append(Launch(code, work))
        boundaries = _boundaries(groups[position], partition, groups[:position])
        kernels.append(Kernel(code.name, code.source, ops, _traffic(fusion, guards), pattern, boundaries, code))
    used = {name for launch in launches for name in launch.code.buffers}
    owned = {*graph.inputs, *storage.outputs}
    temporaries = tuple(dict.fromkeys(b for b in storage.buffers.values() if b not in owned and b.name in used))
    executable = Executable(guards, signature, graph.inputs, storage.outputs, temporaries, tuple(launches))
    return Plan(tuple(kernels), graph, target, executable)
