"""The collector's half of the unwinder: tables and layouts go in, stacks and events come out."""
