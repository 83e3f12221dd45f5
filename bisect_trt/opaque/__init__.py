"""Nodes that the reference cannot run, such as plugins."""
