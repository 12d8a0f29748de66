"""What all plans share: element types, default operands, the epilogue and the hints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fusewright.cutlass import _arguments, epilogue
from fusewright.cutlass._elements import Elements, as_element
from fusewright.cutlass._hints import Hint, MathInstruction, TileDescription, as_tile_description
from fusewright.cutlass._operation import Operation
from fusewright.cutlass.backend.utils.device import device_cc
from fusewright.cutlass.epilogue._visitor import Visitor
from fusewright.cutlass.library import ConvKind, DataType, MathOperation, OpcodeClass
from fusewright.ir.errors import ArgumentError


def _element(name: str, own: Any, tensor: Any, generic: Any) -> DataType:
    if own is None and tensor is not None:
        own = _arguments.layout(_arguments.array(name, tensor)).dtype
    if own is None and generic is None:
        raise ArgumentError(f"{name} has no element type. Pass {name}, element_{name} or element.")
    return as_element(generic if own is None else own, f"{name}'s element", void=name == "C")


class Plan:
    opclass = Hint(OpcodeClass, OpcodeClass.TensorOp)
    math_operation = Hint(MathOperation)
    tile_description = Hint(as_tile_description)

    #: The class that makes a plan of this kind again.
    _name: str

    def __init__(
        self, kind: ConvKind | None, operands: Sequence[Any], elements: Sequence[Any], element: Any, cc: int | None
    ) -> None:
        """`operands` are A, B, C, D, alpha and beta, and `elements` those of A, B, C, D and the accumulator."""
        self.A, self.B, self.C, self.D, self.alpha, self.beta = operands
        self._cc = cc
        a, b, c, d = (_element(name, elements[i], operands[i], element) for i, name in enumerate("ABCD"))
        default = d if c is DataType.void else c
        accumulator = default if elements[4] is None else as_element(elements[4], "element_accumulator")
        self._operation = Operation(self._name, kind, Elements(a, b, c, d, accumulator))
        # Upstream's tests read these private attributes.
        self._element_a, self._element_b, self._element_c, self._element_d = a, b, c, d
        self._element_accumulator = accumulator

    def _operands(self, *given: Any) -> list[Any]:
        """A, B, C, D, alpha and beta, with the constructor's for those left out."""
        defaults = self.A, self.B, self.C, self.D, self.alpha, self.beta
        return [default if value is None else value for value, default in zip(given, defaults, strict=True)]

    @property
    def cc(self) -> int:
        return device_cc() if self._cc is None else self._cc

    def activations(self) -> list[Callable[..., Any]]:
        return epilogue.get_activations()

    @property
    def activation(self) -> Any:
        """Set by function, by name, or for leaky_relu as a pair with its slope. It replaces an epilogue visitor."""
        return self._operation._activation

    @activation.setter
    def activation(self, value: Any) -> None:
        chosen, *slopes = value if isinstance(value, tuple) and value else (value,)
        known = {function.__name__: function for function in self.activations()}
        function: Any = known.get(chosen) if isinstance(chosen, str) else chosen
        most_slopes = 1 if function is epilogue.leaky_relu else 0
        if function not in known.values() or len(slopes) > most_slopes:
            raise ArgumentError(f"{value!r} is no activation. Use ('leaky_relu', slope) or one of: {', '.join(known)}.")
        numbers = tuple(float(_arguments.number("the slope", slope)) for slope in slopes)
        self._operation = replace(self._operation, _activation=function, _slopes=numbers, _visitor=None)

    @property
    def epilogue_visitor(self) -> Visitor | None:
        """What `epilogue.trace` gave. It replaces alpha, beta and the activation."""
        return self._operation._visitor

    @epilogue_visitor.setter
    def epilogue_visitor(self, visitor: Visitor | None) -> None:
        if self._name != "Gemm":
            raise ArgumentError(f"only a Gemm takes an epilogue visitor. For a {self._name}, set an activation.")
        if not isinstance(visitor, Visitor | None):
            raise ArgumentError(f"epilogue_visitor must come from epilogue.trace, got {type(visitor).__name__}.")
        self._operation = replace(self._operation, _activation=epilogue.identity, _slopes=(), _visitor=visitor)

    def tile_descriptions(self) -> list[TileDescription]:
        """A list of one description, since any other would run the same kernels."""
        return [TileDescription(math_instruction=MathInstruction(opcode_class=self.opclass))]

    def construct(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
    ) -> Operation:
        """The operation for `emit.pytorch`. Later changes to the plan leave it as it is."""
        if tile_description is not None:
            self.tile_description = tile_description
        return self._operation

    def compile(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        print_module: bool = False,
    ) -> Operation:
        """As `construct`. Kernels depend on the arrays, so the first run compiles them."""
        operation = self.construct(tile_description)
        if print_module:
            print(operation.emit())
        return operation
