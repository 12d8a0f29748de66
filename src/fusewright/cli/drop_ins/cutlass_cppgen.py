from fusewright.cli.run import stand_in

stand_in(__name__, "fusewright.cutlass")
