"""An epilogue's source as a flat list of steps. The text is parsed, and never executed."""

from __future__ import annotations

import ast
import collections
import contextlib
import inspect
import itertools
import operator
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusewright.cutlass.epilogue import _errors, _ops
from fusewright.ir.limits import MOST_AXES, MOST_OPS

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
#: These take Python's own numbers too.
_ARITHMETIC = {*_OPERATORS.values(), _ops.identity, _ops.multiply_add}
#: A rough tokenizer, to bound the source's size, comments included. Parsing takes hundreds of bytes for each token.
_TOKEN = re.compile(r"(?P<op>[-+*/]|\w++\()|\w+|\S")
_MOST_TOKENS, _MOST_CHARACTERS = 8 * MOST_OPS, 64 * MOST_OPS
_LONGEST_QUOTE = 200

#: A variable by its name, or else a part of an expression.
Key: TypeAlias = str | ast.expr


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Key, ...]
    options: dict[str, Any]
    node: ast.expr

    @property
    def is_reduction(self) -> bool:
        return self.function in _ops.REDUCTIONS


def _require_small(text: str) -> None:
    def require(count: int, most: int, what: str) -> None:
        if count > most:
            raise _errors.SyntaxError(
                f"the epilogue's source has {count} {what} or more, which exceeds {most}. Compute part of it later."
            )

    require(len(text), _MOST_CHARACTERS, "characters")
    kinds = collections.Counter(found.lastgroup for found in itertools.islice(_TOKEN.finditer(text), _MOST_TOKENS + 1))
    require(kinds["op"] - 1, MOST_OPS, "ops")  # the `def` looks like a call
    require(kinds.total(), _MOST_TOKENS, "tokens")


def _parsed(text: str) -> ast.FunctionDef:
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise _errors.SyntaxError(f"the epilogue's source is not Python: {error}.") from None
    except (RecursionError, MemoryError):  # how the parser reports deep nesting
        raise _errors.SyntaxError(
            "the epilogue has an expression that is too deep for Python's parser. Assign its parts to names."
        ) from None
    if len(statements) != 1 or not isinstance(function := statements[0], ast.FunctionDef):
        raise _errors.SyntaxError("an epilogue's source must be one `def`, and nothing else.")
    return function


def _key(node: ast.expr) -> Key:
    return node.id if isinstance(node, ast.Name) else node


class Source:
    def __init__(self, text: str) -> None:
        _require_small(text)
        self.text = textwrap.dedent(text)
        function = _parsed(self.text)
        #: Every key is a parameter, a number or a step. Each step comes after its operands.
        self.parameters = self._parameters(function.args)
        self.numbers: dict[Key, int | float] = {}
        self.steps: dict[Key, Step] = {}
        #: Each variable so far, with the number of places that read it.
        self.reads = dict.fromkeys(self.parameters, 0)
        *body, last = function.body
        has_docstring = ast.get_docstring(function, clean=False) is not None
        for statement in body[1:] if has_docstring else body:
            self._assign(statement)
        self.outputs = self._returned(last)
        if "accum" not in self.parameters:
            raise _errors.SyntaxError("Cannot find 'accum' in the argument list.").noting("It stands for A @ B.")

    def quoted(self, part: str | ast.expr | ast.stmt | ast.arg) -> str:
        """A part's text on one short line. `ast.unparse` recurses, and `get_source_segment` is slow on long lines."""
        if not isinstance(part, str):
            lines = self.text.encode().splitlines()[part.lineno - 1 : part.end_lineno]  # the offsets count bytes
            lines[-1] = lines[-1][: part.end_col_offset]
            lines[0] = lines[0][part.col_offset :]
            part = b" ".join(map(bytes.strip, lines)).decode()
        return part if len(part) <= _LONGEST_QUOTE else f"{part[:_LONGEST_QUOTE]} ..."

    def _unsupported(self, node: str | ast.expr | ast.stmt | ast.arg, rule: str) -> Exception:
        return _errors.SyntaxError(f"an epilogue cannot have `{self.quoted(node)}`: {rule}.")

    def _parameters(self, arguments: ast.arguments) -> list[str]:
        if starred := arguments.vararg or arguments.kwarg:
            raise self._unsupported(starred, "each parameter needs a name, and no star")
        items = *arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs
        names = collections.Counter(item.arg for item in items)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise _errors.SyntaxError(f"Variable '{repeated[0]}' cannot be defined twice.").noting("Use a new name.")
        return list(names)

    def _returned(self, statement: ast.stmt) -> list[str]:
        if not isinstance(statement, ast.Return) or statement.value is None:
            raise _errors.SyntaxError("an epilogue must end by returning its outputs, as in `return D`.")
        items = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
        names = [item.id for item in items if isinstance(item, ast.Name)]
        if len(names) < len(items):
            raise _errors.SyntaxError("Return value cannot be an expression").noting("Assign it to a name first.")
        if len((self.reads.keys() - self.parameters).intersection(names)) < len(names):
            raise self._unsupported(statement, "it returns names that it has assigned, each once")
        return names

    def _assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                if name in self.reads:
                    raise _errors.SyntaxError(f"Variable '{name}' cannot be defined twice.").noting("Use a new name.")
            case _:
                raise self._unsupported(statement, "each statement before the return assigns to one name")
        # With no recursion, since a long sum is a deep tree. Each step is found before its operands.
        found: list[tuple[Key, Step]] = [(name, self._step(value))]
        waiting = list(found[0][1].operands)
        while waiting:
            match operand := waiting.pop():
                case str():
                    self._read(operand)
                case ast.Constant(int() | float() as number):
                    self._note_number(operand, number, operand)
                case _:
                    if (step := self._step(operand)).is_reduction:
                        raise self._unsupported(operand, "a reduction is only returned, and no operand")
                    found.append((operand, step))
                    waiting += step.operands
        for key, step in reversed(found):
            self._add(key, step)
        self.reads[name] = 0

    def _read(self, name: str) -> None:
        if name not in self.reads:
            raise _errors.SyntaxError(f"Variable '{name}' is undefined.").noting("Make it a parameter.")
        if name in self.steps and self.steps[name].is_reduction:
            raise self._unsupported(name, "a reduction is only returned, and no operand")
        self.reads[name] += 1

    def _note_number(self, key: Key, number: int | float, node: ast.expr) -> None:
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise self._unsupported(node, "that number is too large even for a float")
        self.numbers[key] = +number  # True is 1

    def _add(self, key: Key, step: Step) -> None:
        """Adds a step. Arithmetic on literals alone is done here by Python, so it does not wrap at 32 bits."""
        if step.function in _ARITHMETIC and all(operand in self.numbers for operand in step.operands):
            with contextlib.suppress(ArithmeticError):  # a division by 0 is left to give its infinity
                return self._note_number(key, step.function(*map(self.numbers.get, step.operands)), step.node)
        self.steps[key] = step

    def _step(self, node: ast.expr) -> Step:
        match node:
            case ast.Name() | ast.Constant(int() | float()):
                return Step(_ops.identity, (_key(node),), {}, node)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return Step(_OPERATORS[type(sign)], (_key(left), _key(right)), {}, node)
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return Step(_OPERATORS[type(sign)], (_key(operand),), {}, node)
            case ast.Call(ast.Name(name)) if name in _ops.BY_NAME:
                return self._call(_ops.BY_NAME[name], node)
        raise self._unsupported(node, f"it may use numbers, + - * / and {', '.join(_ops.BY_NAME)}")

    def _call(self, function: Callable[..., Any], node: ast.Call) -> Step:
        keywords = {item.arg: item.value for item in node.keywords if item.arg}
        if len(keywords) < len(node.keywords):
            raise self._unsupported(node, "each keyword is spelled out, and given once")
        try:
            bound = inspect.signature(function).bind(*node.args, **keywords)
        except TypeError as error:
            raise self._unsupported(node, str(error)) from None
        if bound.kwargs:  # our ops have some that CUTLASS's lack
            raise self._unsupported(node, f"it takes no {', '.join(bound.kwargs)}")
        options = {name: self._axes(x, node) for name, x in bound.arguments.items() if name in _ops.OPTIONS}
        operands = tuple(_key(x) for name, x in bound.arguments.items() if name not in options)
        return Step(function, operands, options, node)

    def _axes(self, option: ast.expr, call: ast.Call) -> list[int]:
        items: Sequence[ast.expr] = option.elts if isinstance(option, ast.List | ast.Tuple) else [option]
        if len(items) > MOST_AXES:
            raise self._unsupported(call, f"that is {len(items)} axes, which exceeds {MOST_AXES}. Merge some")
        numbers = []
        for item in items:
            match item:
                case ast.Constant(int(number)) if number < 2**63:
                    numbers.append(+number)
                case ast.UnaryOp(ast.USub(), ast.Constant(int(number))) if number < 2**63:
                    numbers.append(-number)
                case _:
                    raise self._unsupported(call, "axes and shapes are literal numbers")
        return numbers
