"""Saved plans. docs/shipping.md describes the format, and `files` writes and reads it.

`archive` is the zip container. `tables` and `expressions` hold all that running a plan needs, as flat records, and
`encoding` holds the rest as JSON. `programs` divides a plan between them. `format1` migrates the first format.
`cached` writes the disk cache's entries in the same encoding.
"""
