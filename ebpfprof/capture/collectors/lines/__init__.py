"""Names the lines that feed a growing holder in an interpreter, with hardware watchpoints."""
