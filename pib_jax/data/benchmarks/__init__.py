"""The tasks of VTAB-1k, FGVC and HTA: their definitions, and fetching their data."""
