"""The GPU's kernel for each of the nodes that sort or search."""

from __future__ import annotations

from fusewright.ir.sorting import DigitCounts, Merge, RadixPass, Search, Select, Sort
from fusewright.ir.target import Target
from fusewright.templates.sort import network, radix, search, select
from fusewright.templates.sort.problem import Problem, SortKernel

_KERNELS = {
    Sort: ("sorting network", network.network_program),
    Merge: ("merge", search.merge_program),
    DigitCounts: ("radix histogram", radix.counting_program),
    RadixPass: ("radix pass", radix.pass_program),
    Select: ("radix select", select.select_program),
    Search: ("binary search", search.search_program),
}


def configurations(problem: Problem, target: Target) -> list[SortKernel]:
    return [SortKernel(problem, target, *_KERNELS[type(problem.op)])]
