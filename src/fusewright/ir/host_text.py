"""Parses the Python text of format 1's host expressions. Nothing is evaluated, and other syntax is refused."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable

from fusewright.ir import dtypes as dt
from fusewright.ir import host

_OPERATORS: dict[type, host.Operator] = {
    ast.Add: host.add, ast.Sub: host.subtract, ast.Mult: host.multiply, ast.Div: host.divide,
    ast.FloorDiv: host.floor_divide, ast.Mod: host.remainder, ast.Pow: host.power, ast.Lt: host.less,
    ast.LtE: host.less_equal, ast.Gt: host.greater, ast.GtE: host.greater_equal, ast.Eq: host.equal,
    ast.NotEq: host.not_equal, ast.And: host.logical_and, ast.Or: host.logical_or,
}  # fmt: skip


def parse(text: str, is_float: Callable[[str], bool]) -> host.Value:
    """`is_float` gives the type of a symbol."""

    def value(node: ast.expr) -> host.Value:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name("inf" | "nan" as name):
                return math.inf if name == "inf" else math.nan
            case ast.Name(name):
                return host.symbol(name, is_float(name))
            case ast.UnaryOp(ast.Not(), operand):
                return host.logical_not(value(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return host.multiply(value(operand), 1)
            case ast.UnaryOp(ast.USub(), operand):
                x = value(operand)
                return -x if isinstance(x, int | float) else host.folded(host.multiply, (x, -1))
            case ast.BinOp(ast.Constant(1), ast.LShift(), shift):
                return host.power(2, value(shift))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return host.folded(_OPERATORS[type(op)], (value(left), value(right)))
            case ast.BoolOp(ast.Or(), [ast.BinOp(op=ast.FloorDiv()) as count, ast.Constant(1)]):  # it is not negative
                return host.maximum(value(count), 1)
            case ast.BoolOp(op, operands):
                return functools.reduce(_OPERATORS[type(op)], map(value, operands))
            case ast.Compare(ast.Call(ast.Attribute(x, "hex"), [], []), [ast.Eq()], [ast.Constant(str(digits))]):
                return host.is_exactly(value(x), float.fromhex(digits))
            case ast.Compare(ast.Call(ast.Name("repr"), [x], []), [ast.Eq()], [ast.Constant(str(digits))]):
                return host.is_exactly(value(x), host.kind(value(x))(digits))
            case ast.Compare(first, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = list(map(value, [first, *others]))
                links: list[host.Value] = [_OPERATORS[type(op)](*sides[at : at + 2]) for at, op in enumerate(ops)]
                return functools.reduce(host.logical_and, links)
            case ast.Call(ast.Name("min"), [a, b], []):
                return host.minimum(value(a), value(b))
            case ast.Call(ast.Name("abs"), [x], []):
                return host.absolute(value(x))
            case ast.Call(ast.Name("rounded"), [x, ast.Constant(str(name))], []) if name in dt.DTYPES:
                return host.ROUND_TO[dt.DTYPES[name]](value(x))
            case ast.Call(ast.Attribute(x, "bit_length"), [], []):
                return host.bit_length(value(x))
        raise ValueError(f"{ast.unparse(node)!r} is not an expression that format 1 allows")

    return value(ast.parse(text, mode="eval").body)
