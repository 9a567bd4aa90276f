"""One module per group of routes. Each has `blueprint(site)`, and is found by its presence."""
