"""What the back end keeps of a compiled graph for other processes.

`values` encodes graphs and host code as data, with `symbols` for their symbolic sizes. `keys` says which of Dynamo's
graphs may share an entry in AOTAutograd's cache. `artifacts` serves `torch.compiler.save_cache_artifacts`, and
`precompiled` serves `aot_compile`.
"""
