"""The sort template: sorting networks, radix sorts, merges and binary searches."""
