"""What a run stores: its folder, result, checkpoints and logs."""
