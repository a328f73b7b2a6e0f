"""An AMD GPU that is not there: Triton's real compiler, driver and launcher, over a stub of HIP."""
