"""Times are whole nanoseconds everywhere."""

MILLISECOND = 1_000_000
SECOND = 1_000_000_000
