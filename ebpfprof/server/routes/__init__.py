"""One module per group of routes. Each has `blueprint(state)`, which `wsgi` registers."""
