"""Workloads, their timing, and the sweeps. docs/tuning.md is their manual."""
