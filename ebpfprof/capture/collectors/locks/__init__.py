"""`--locks`: who holds pthread mutexes and rwlocks, and what they allocate meanwhile."""
