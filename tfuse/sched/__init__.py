"""A segment's axes, the schedule primitives, candidate schedules and their cost."""
