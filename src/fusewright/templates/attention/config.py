"""The struct of facts that a template is compiled with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.codegen.printer import c_type
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import KEPT
from fusewright.ir.nodes import Node
from fusewright.templates.attention.problem import Problem
from fusewright.templates.printer import constants


def _grain(fields: Sequence[Node]) -> int:
    return max([4, *(node.dtype.itemsize for node in fields)])


def struct_bytes(fields: Sequence[Node]) -> int:
    return -(-sum(node.dtype.itemsize for node in fields) // _grain(fields)) * _grain(fields)


def _struct(name: str, fields: Sequence[Node]) -> str:
    """With the widest first, there are no gaps."""
    ordered = sorted(enumerate(fields), key=lambda pair: -pair[1].dtype.itemsize)
    declared = " ".join(f"{c_type(node.dtype)} of{number};" for number, node in ordered)
    return f"struct alignas({_grain(fields)}) {name} {{ {declared} }};"


def method(signature: str, result: str) -> str:
    return f"static METHOD {signature} {{ return {result}; }}"


def config(problem: Problem, own: Mapping[str, int], more: Sequence[str] = ()) -> list[str]:
    """The facts that all templates have, and then a template's `own`. Those that end in 0 or 1 are a stream's."""
    sweep, (low, high) = problem.sweep, problem.band
    facts = {
        "SIDE": sweep.side, "PACKED": problem.packed, "CHAINED": problem.chained, "SPLIT": sweep.split_kv > 1,
        "RAGGED": bool(sweep.starts[sweep.side]), "SKIPS": problem.skips, "HAS_LOW": bool(low), "REVERSED": bool(high),
        "MASKED": bool(sweep.mask), "SOFTMAX": bool(sweep.logit), "TESTS": KEPT in problem.inner,
        "PRODUCTS": 1 + (1 in problem.factors), "STREAMS": 1 + (3 in problem.factors), "FOLDS": len(problem.folds),
        "HAS_COLUMNS": bool(problem.hoisted["column"]), "SIZES0": problem.size(0), "SIZES1": problem.size(1),
        "WEIGHS0": 0 in problem.weighted, "WEIGHS1": 1 in problem.weighted, **own,
    }  # fmt: skip
    maxima = (f"number == {at}" for at, which in enumerate(problem.folds) if sweep.results[which].kind == "max")
    lines = [
        *constants(facts),
        *(_struct(scope.title(), fields) for scope, fields in problem.hoisted.items()),
        f"typedef fw_spot<Whole, Row, Column, {max(1, len(problem.folds))}, idx> Spot;",
        method("float fold(int number, float a, float b)", f"{' || '.join(maxima) or 'false'} ? fw_max(a, b) : a + b"),
    ]
    for stream, which in problem.weighted.items():
        dtype = sweep.results[which].dtype
        lines.append(
            method(f"auto rounded(fw_number<{stream}>, float x)", "x" if dtype is dt.float32 else f"fw_to_{dtype}(x)")
        )
    return ["struct C {", *(f"  {line}" for line in (*lines, *more)), "};"]
