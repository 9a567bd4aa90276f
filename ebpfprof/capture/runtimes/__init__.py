"""What the root process knows of language runtimes in general."""
