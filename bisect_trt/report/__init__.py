"""Showing and saving a result. Nothing here starts a run."""
