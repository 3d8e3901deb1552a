"""The automatic choices. Nothing here reads a clock, a file or a device."""
