"""Graph rewrites that run before fusion."""
