"""Each of these takes a family and gives a family: censoring, truncation, extra zeros and mixing."""
