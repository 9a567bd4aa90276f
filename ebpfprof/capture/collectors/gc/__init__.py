"""Garbage collections, seen at the points that each runtime declares."""
