"""The HotSpot JVM."""
