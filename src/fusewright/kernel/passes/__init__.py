"""Passes over the kernel IR. Each back end lists those that it runs."""
