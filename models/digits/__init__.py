"""The model that is bundled with the project."""
