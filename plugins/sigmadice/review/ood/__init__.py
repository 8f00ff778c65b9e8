"""Detection of out-of-distribution inputs, for which no bound holds."""
