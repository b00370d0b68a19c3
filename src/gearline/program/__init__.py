"""The compiled record and its file format."""
