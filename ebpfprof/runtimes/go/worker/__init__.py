"""Go's own table of functions, which stripping leaves in place."""
