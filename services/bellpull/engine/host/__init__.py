"""A process's models, of which some are always loaded and the others on demand."""
