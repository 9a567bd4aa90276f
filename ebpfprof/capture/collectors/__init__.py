"""Collectors turn ring-buffer records into the records of a recording."""
