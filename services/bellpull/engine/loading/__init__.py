"""From a model's name and the engine's settings to a model that is ready to run."""
