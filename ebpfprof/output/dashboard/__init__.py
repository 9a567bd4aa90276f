"""The dashboard's files and data, for the server and for the one-file export alike."""
