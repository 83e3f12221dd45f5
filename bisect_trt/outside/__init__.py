"""Judges what was built or run elsewhere: saved outputs, a saved engine, and the code around an engine."""
