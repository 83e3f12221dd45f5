"""Reading and writing inputs and outputs."""
