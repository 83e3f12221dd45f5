"""Whether an engine is wrong, where and why."""
