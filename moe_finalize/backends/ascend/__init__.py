"""The host side of the schedule for Ascend NPUs."""
