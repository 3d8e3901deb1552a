"""`pib speed`: times the real steps, beside a PyTorch baseline. Needs no download."""
