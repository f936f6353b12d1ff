"""The parts of failover.py: its records, its watch for lost attempts, and its outbox."""
