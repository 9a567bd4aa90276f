"""Conclusions drawn from a recording, as data."""
