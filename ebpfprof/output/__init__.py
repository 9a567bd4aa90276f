"""The report, the export formats and the documents of the dashboard."""
