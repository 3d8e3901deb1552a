"""The pmapped step, and the run around it. Importing this package itself loads no JAX."""
