"""`--off-cpu`: where threads sleep, wait for a CPU, and wait for locks."""
