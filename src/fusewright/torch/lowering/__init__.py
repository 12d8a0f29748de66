"""The lowerings of ATen's ops to ours. Each follows eager PyTorch, where that differs from the array API."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # importing a module registers its lowerings
    importlib.import_module(f"{__name__}.{_module.name}")
