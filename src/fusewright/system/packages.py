"""The versions of installed packages."""


def installed(*names: str) -> str:
    """Those of these distributions that are installed, as in "numpy 2.1.0, torch 2.13.0", or "none"."""
    from importlib import metadata  # slow to import, and only `fusewright doctor` needs it

    found = (f"{name} {one.version}" for name in names for one in list(metadata.distributions(name=name))[:1])
    return ", ".join(found) or "none"
