"""The GPU schedule's host side: its tiling, and the back ends that run it."""
