"""HTML in which every string is text unless `tag` made it."""

import html
from collections.abc import Iterable
from typing import TypeAlias


class Markup(str):
    """Safe to put in a page as it is."""


Content: TypeAlias = "str | Iterable[Content] | None"


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content, quote=False)
    return "".join(map(_joined, content or ()))


def opening(name: str, /, **attributes: object) -> Markup:
    """`class_` is class, and `data_x` is data-x. An attribute that is None is left out."""
    pairs = ((key.strip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    spelled = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    return Markup(f"<{name}{spelled}>")


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    return Markup(f"{opening(name, **attributes)}{_joined(content)}</{name}>")
