"""Where threads wait, and who holds the locks."""
