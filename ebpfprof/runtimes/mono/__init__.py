"""Mono."""
