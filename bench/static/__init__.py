"""What is counted and not timed, and so needs no accelerator."""
