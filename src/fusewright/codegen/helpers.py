"""The C helpers that generated code calls. A kernel's source carries only those that it uses.

In the .h files, a definition follows a blank line and is not indented. Each defines the first fw_ name in it.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

_HELPER = re.compile(r"\bfw_\w+")


@functools.cache
def _definitions(headers: tuple[Path, ...]) -> tuple[str, dict[str, str]]:
    always, named = [], {}
    for file in (Path(__file__).with_name("common.h"), *headers):
        for block in re.split(r"\n\n(?=\S)", file.read_text().strip()):
            if found := _HELPER.search(block):
                named[found[0]] = block
            else:
                always.append(block)
    return "\n".join(always), named


def with_helpers(kernel: str, headers: tuple[Path, ...]) -> str:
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
