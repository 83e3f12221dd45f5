"""Everything that runs a graph."""
