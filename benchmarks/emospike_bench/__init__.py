"""`emospike bench`: workloads × engines × devices × sizes."""
