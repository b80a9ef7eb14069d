"""The sampler's settings, and the peers' names for them."""
