"""What a gateway knows of the other services."""
