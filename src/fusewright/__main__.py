"""`python -m fusewright`."""

from fusewright.cli import main

main()
