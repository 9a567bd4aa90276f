"""One module per group of routes. Each has `blueprint(state)`, and is found by its presence."""
