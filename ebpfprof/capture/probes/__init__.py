"""Uprobes for every collector: attached with a PID filter, and armed as the budget allows."""
