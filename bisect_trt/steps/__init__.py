"""The steps that the pipeline calls, one file each."""
