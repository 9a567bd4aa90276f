"""What snapshots say: who holds the memory, and what grows."""
