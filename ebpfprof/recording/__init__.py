"""The recording: its data model, SQLite store and queries."""
