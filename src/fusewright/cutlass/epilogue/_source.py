"""An epilogue's source as a list of assignments. The text is parsed, and never executed."""

from __future__ import annotations

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from fusewright.cutlass.epilogue import _errors, _ops

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}

#: A string is a variable's name.
Expression: TypeAlias = "str | int | float | Call"


class Call(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Expression, ...]
    options: dict[str, Any]
    text: str

    def __str__(self) -> str:
        return self.text


def is_reduction(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.function in _ops.REDUCTIONS


def _unsupported(node: ast.AST, rule: str) -> Exception:
    return _errors.SyntaxError(f"an epilogue cannot have `{ast.unparse(node).splitlines()[0]}`: {rule}.")


class Source:
    def __init__(self, text: str) -> None:
        self.text = textwrap.dedent(text)
        statements = ast.parse(self.text).body
        if len(statements) != 1 or not isinstance(function := statements[0], ast.FunctionDef):
            raise _errors.SyntaxError("an epilogue's source must be one `def`, and nothing else.")
        if function.args.vararg or function.args.kwarg:
            raise _unsupported(function.args, "each parameter needs a name")
        self.parameters = [
            item.arg for item in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
        ]
        self.assignments: dict[str, Expression] = {}
        #: Each variable, once for each place that reads it.
        self.reads: list[str] = []
        *body, last = function.body
        for statement in body[ast.get_docstring(function) is not None :]:
            self._assign(statement)
        self.outputs = self._returned(last)
        if "accum" not in self.parameters:
            raise _errors.SyntaxError("Cannot find 'accum' in the argument list.").noting("It stands for A @ B.")

    def _assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                if name in self.parameters or name in self.assignments:
                    raise _errors.SyntaxError(f"Variable '{name}' cannot be defined twice.").noting("Use a new name.")
                self.assignments[name] = self._expression(value)
            case _:
                raise _unsupported(statement, "each statement before the return assigns to one name")

    def _returned(self, statement: ast.stmt) -> list[str]:
        if not isinstance(statement, ast.Return) or statement.value is None:
            raise _errors.SyntaxError("an epilogue must end by returning its outputs, as in `return D`.")
        items = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
        names = [item.id for item in items if isinstance(item, ast.Name)]
        if len(names) < len(items):
            raise _errors.SyntaxError("Return value cannot be an expression").noting("Assign it to a name first.")
        if len(self.assignments.keys() & names) < len(names):
            raise _unsupported(statement, "it returns names that it has assigned, each once")
        return names

    def _operand(self, node: ast.expr) -> Expression:
        found = self._expression(node)
        if is_reduction(found):
            raise _unsupported(node, "a reduction is only returned, and no operand")
        return found

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(int() | float() as value):
                return value
            case ast.Name(name):
                if name not in self.parameters and name not in self.assignments:
                    raise _errors.SyntaxError(f"Variable '{name}' is undefined.").noting("Make it a parameter.")
                if is_reduction(self.assignments.get(name, 0)):
                    raise _unsupported(node, "a reduction is only returned, and no operand")
                self.reads.append(name)
                return name
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return Call(_OPERATORS[type(sign)], (self._operand(left), self._operand(right)), {}, ast.unparse(node))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return Call(_OPERATORS[type(sign)], (self._operand(operand),), {}, ast.unparse(node))
            case ast.Call(ast.Name(name)) if name in _ops.BY_NAME:
                return self._call(_ops.BY_NAME[name], node)
        raise _unsupported(node, f"it may use numbers, + - * / and {', '.join(_ops.BY_NAME)}")

    def _call(self, function: Callable[..., Any], node: ast.Call) -> Call:
        try:
            bound = inspect.signature(function).bind(
                *node.args, **{str(item.arg): item.value for item in node.keywords}
            )
        except TypeError as error:
            raise _unsupported(node, str(error)) from None
        try:
            options = {name: ast.literal_eval(x) for name, x in bound.arguments.items() if name in _ops.OPTIONS}
        except ValueError:
            raise _unsupported(node, "axes and shapes are literal numbers") from None
        operands = tuple(self._operand(x) for name, x in bound.arguments.items() if name not in options)
        return Call(function, operands, options, ast.unparse(node))
