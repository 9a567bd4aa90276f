"""The unprivileged, restartable process that parses binaries."""
