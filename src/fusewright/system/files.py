"""Writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` only if the block ends without an error."""
    draft = path.with_name(f"{path.name[:200]}.{os.urandom(6).hex()}.draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) if error.filename else error from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
