"""Saved plans. docs/shipping.md describes the format, and `files` writes and reads it.

`archive` is the zip container. `tables` and `programs` hold all that running a plan needs, as flat records. `encoding`
holds the rest, which only Python needs, as JSON. `format1` migrates the first format, whose host program was text.
"""
