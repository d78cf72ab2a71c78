"""Running a plan's transfers between the host, devices and ranks."""
