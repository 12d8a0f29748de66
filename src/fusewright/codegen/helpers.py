"""The C helpers that generated code calls. A kernel's source carries only those that it uses.

In the .h files, a definition follows a blank line and is not indented. Each defines the first fw_ name in it.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

_HELPER = re.compile(r"\bfw_\w+")


class Header(NamedTuple):
    """A file of helpers. With a `condition`, each is wrapped in that `#if`, and any earlier version in the `#else`."""

    path: Path
    condition: str = ""


@functools.cache
def _definitions(headers: tuple[Header, ...]) -> tuple[str, dict[str, str]]:
    always, named = [], dict[str, str]()
    for path, condition in (Header(Path(__file__).with_name("common.h")), *headers):
        for block in re.split(r"\n\n(?=\S)", path.read_text().strip()):
            if not (found := _HELPER.search(block)):
                always.append(block)
            elif condition:
                otherwise = f"#else\n{named[found[0]]}\n" if found[0] in named else ""
                named[found[0]] = f"#if {condition}\n{block}\n{otherwise}#endif"
            else:
                named[found[0]] = block
    return "\n".join(always), named


def with_helpers(kernel: str, headers: tuple[Header, ...]) -> str:
    always, named = _definitions(headers)
    started: set[str] = set()
    blocks: list[str] = []

    def include(text: str) -> None:
        for name in _HELPER.findall(text):
            if name in named and name not in started:
                started.add(name)
                include(named[name])
        blocks.append(text)

    include(kernel)
    return "\n\n".join([always, *blocks]) + "\n"
