"""One reader per format. Each returns a `Listing`, and decodes no image."""
