"""One module for each kind of job. The worker finds them by itself."""
