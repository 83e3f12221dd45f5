"""What is under test: a graph, its inputs, how it is built, and what counts as right."""
