"""`--calls PATTERN`: how often functions are called, for how long, and what they allocate."""
