"""Every op in one place: its dtype and shape rule, and its decomposition to primitives."""

from fusewright.ops import array, casts, codes, elementwise, indexing, linalg, reductions, views

array.OPS |= {name: getattr(module, name) for module in (elementwise, reductions, views) for name in module.__all__}
array.OPS |= {op.__name__: op for op in (indexing.getitem, indexing.setitem, indexing.update)}
array.OPS |= {op.__name__: op for op in (casts.astype, casts.from_number, codes.convert_codes, linalg.matmul)}
