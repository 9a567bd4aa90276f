"""The HTTP server: dashboard, JSON API and /metrics."""
