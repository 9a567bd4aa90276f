"""Metric families. Each module here has `families(recording, settings)`, which yields them.

Anyone who can reach the port may read them. So a label takes one of a bounded set of values, and
none names a function or a file unless `settings.metrics_functions` asks for it.
"""
