"""Properties of crystals, from their structures."""
