"""A finished run as files that serve without pib_jax: ONNX, StableHLO and what goes with them."""
