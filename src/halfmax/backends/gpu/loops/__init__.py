"""The loops that all row ops share."""
