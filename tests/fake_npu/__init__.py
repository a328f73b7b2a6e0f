"""The `ascend` back end with no NPU: triton-ascend's own lowering, driver and launcher, and the result run on the CPU.

It says nothing of the last compiler stages, of the device, or of speed.
"""
