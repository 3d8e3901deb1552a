"""The devices, and a model that is placed on them."""
