"""Graph rewrites that run before fusion. `prepare.py` lists them in order."""
