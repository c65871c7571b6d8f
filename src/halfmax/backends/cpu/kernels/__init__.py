"""The row ops' arithmetic: the terms to sum over a row, and the results to form from the sums. See `base`."""
