"""The templates, and the choice among a template's configurations."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from fusewright.ir.choices import Choices
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.attention import problem as attention
from fusewright.templates.convolution import problem as convolution
from fusewright.templates.decode import problem as decode
from fusewright.templates.gemv import problem as gemv
from fusewright.templates.interface import Configured, Template
from fusewright.templates.matmul import problem as matmul
from fusewright.templates.scan import problem as scan
from fusewright.templates.scatter import problem as scatter
from fusewright.templates.segment import problem as segment
from fusewright.templates.sort import problem as sort

TEMPLATES = (
    Template("decode", decode.matches, decode.problem_of),
    Template("attention", attention.results_in, attention.problem_of),
    Template("gemv", gemv.gemvs_in, gemv.problem_of),
    Template("matmul", matmul.matmuls_in, matmul.problem_of),
    Template("convolution", convolution.convs_in, convolution.problem_of),
    Template("sort", sort.ops_in, sort.problem_of),
    Template("scan", scan.scans_in, scan.problem_of),
    Template("scatter", scatter.scatters_in, scatter.problem_of),
    Template("segment", segment.reductions_in, segment.problem_of),
)


def configured(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Configured | None:
    """The configuration that tuning asks for, or None if the fusion is not a template's. `guards` stays as it is."""
    for template in TEMPLATES:
        if template.matches(fusion):
            module = importlib.import_module(f"{__package__}.{template.name}.{'gpu' if target.is_gpu else 'cpu'}")
            found: Sequence[Configured] = module.configurations(template.problem(fusion, guards.trial()), target)
            found = [one for one in found if one.is_batch_invariant or not choices.batch_invariant]
            return found[choices.tile % len(found)]
    return None
