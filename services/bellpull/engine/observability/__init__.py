"""The flight recorder: what each window cost, what was lost, and why."""
