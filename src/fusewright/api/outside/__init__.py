"""What a function reads and changes besides its arguments.

A function is first traced in a sandbox (`sandbox`), where it sees the outside only through proxies. Each read becomes
a guard (`reads`), and nothing real is changed. If it only read, and called only pure functions (`purity`), later calls
check the guards and skip tracing.

Any other function runs on the real objects, on every call (`state`). Traced arrays stand in for the real ones
meanwhile, and what it stored is made real once the kernels have been launched.
"""
