"""What the `gc` module of a runtime's package uses to declare its probes."""
