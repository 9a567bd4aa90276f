"""The Boehm-Demers-Weiser collector."""
