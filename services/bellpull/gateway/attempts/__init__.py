"""The parts of failover.py: its records, its watch for lost attempts, and its queue to the bus."""
