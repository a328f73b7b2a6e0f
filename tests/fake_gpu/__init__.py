"""The `cuda` back end with no GPU: Triton's own driver and launcher, a stub libcuda, and a PTX executor.

It checks the PTX and all that leads to its launch. It says nothing of ptxas, of races within a block, or of speed.
"""
