"""Reads the settings of a run from the trtexec command that the user already has."""
