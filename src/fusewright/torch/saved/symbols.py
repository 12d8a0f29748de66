"""Fake tensors and symbolic numbers from their saved descriptions, in a shape environment of their own."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, RuntimeAssert, ShapeEnv
from torch.utils._traceback import CapturedTraceback

from fusewright.plan.saved.bounds import identifier, require

#: The class of each kind of symbolic number, by the name of its Python type.
KINDS = {"int": (int, torch.SymInt), "float": (float, torch.SymFloat), "bool": (bool, torch.SymBool)}


def hints_of(inputs: Sequence[Any]) -> dict[str, int]:
    """This call's value of each symbol among a graph's inputs, even of one that a guard has replaced since."""
    nodes = (x.node for x in inputs if isinstance(x, torch.SymInt))
    return {x._expr.name: int(x.hint) for x in nodes if x._expr.is_Symbol and x.hint is not None}


def expression(parts: Sequence[Any]) -> Any:
    module, name, *args = parts
    require(module.startswith(("sympy.", "torch.utils._sympy.")), f"{module} has no symbolic functions")
    kind = getattr(importlib.import_module(module), name)
    require(issubclass(kind, sympy.Basic), f"{name} is not a symbolic function")
    require(all(isinstance(x, sympy.Basic | int | float) for x in args), f"{name} has an operand that is no number")
    return kind(*args)


def symbol(parts: Sequence[Any]) -> Any:
    name, assumptions = parts
    return sympy.Symbol(identifier(name), **assumptions)


class Fakes:
    """Makes one entry's fake values. `hints` replace the saved values of the symbols that they name."""

    def __init__(self, hints: Mapping[str, int]) -> None:
        self._hints = hints
        self._symbols: dict[Any, Any] = {}  # the new symbol for each saved one
        self._values: dict[Any, Any] = {}  # the hint of each saved symbol that has one
        self._storages: dict[int, Any] = {}

    @functools.cached_property
    def _mode(self) -> Any:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def declare(self, parts: Sequence[Any]) -> None:
        """Makes the new symbol for a saved one, with the same range."""
        saved, hint, least, most = parts
        shapes, source = self._mode.shape_env, ConstantSource(saved.name)
        if hint is None:
            with shapes.ignore_fresh_unbacked_symbols():
                made = shapes.create_unbacked_symint() if saved.is_integer else shapes.create_unbacked_symfloat()
            new = made.node.expr
        else:
            hint = self._values[saved] = self._hints.get(saved.name, hint)
            create = shapes.create_symbol if saved.is_integer and least > 1 else shapes.create_unspecified_symbol
            new = create(hint, source, DimDynamic.DYNAMIC)
        if saved.is_integer:
            shapes.constrain_symbol_range(new, least, most)
        self._symbols[saved] = new

    def assertion(self, parts: Sequence[Any]) -> None:
        """Notes a condition on an unbacked symbol, which the graph asserts as it runs."""
        saved, condition = parts
        known = self._mode.shape_env.deferred_runtime_asserts.setdefault(self._symbols[saved], [])
        known.append(RuntimeAssert(condition.xreplace(self._symbols), "", CapturedTraceback(None)))

    def number(self, parts: Sequence[Any]) -> Any:
        name, saved = parts
        plain, symbolic = KINDS[name]
        hint = plain(saved.xreplace(self._values)) if saved.free_symbols <= self._values.keys() else None
        return symbolic(SymNode(saved.xreplace(self._symbols), self._mode.shape_env, plain, hint))

    def tensor(self, parts: Sequence[Any]) -> Any:
        dtype, device, shape, strides, offset, storage, is_conj, is_neg = parts
        with self._mode.shape_env.suppress_guards(), torch.inference_mode(False):
            meta = torch.empty(0, dtype=dtype, device="meta")
            meta.set_(self._storages.setdefault(storage, meta.untyped_storage()), offset, shape, strides)
            torch._C._set_conj(meta, is_conj)
            torch._C._set_neg(meta, is_neg)
            return FakeTensor(self._mode, meta, device)
