"""Erlang and Elixir, on the BEAM."""
