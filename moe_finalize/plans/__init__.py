"""From a checked call to its launch, cached for every batch size."""
