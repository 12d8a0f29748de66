"""Direct convolutions on a GPU: depthwise ones, and grouped ones with narrow groups."""
