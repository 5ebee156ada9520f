"""Tables that do not fit in memory: streamed files and Dask's partitions."""
