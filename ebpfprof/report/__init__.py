"""The terminal and JSON report, one module per section."""
