"""The templates, and the choice among a template's configurations."""

from __future__ import annotations

from fusewright.ir.choices import Choices
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.attention.template import ATTENTION
from fusewright.templates.interface import Configured
from fusewright.templates.matmul.template import MATMUL

TEMPLATES = (ATTENTION, MATMUL)


def configured(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Configured | None:
    """The configuration that tuning asks for, or None if the fusion is not a template's. `guards` stays as it is."""
    for template in TEMPLATES:
        if template.matches(fusion):
            found = template.configurations(fusion, guards.trial(), target)
            return found[choices.tile % len(found)]
    return None
