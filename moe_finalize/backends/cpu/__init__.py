"""The host side of the Numba kernel."""
