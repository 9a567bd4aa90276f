"""CRuby."""
