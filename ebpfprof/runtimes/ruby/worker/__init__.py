"""Decodes CRuby's line tables and machine code."""
