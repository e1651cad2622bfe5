"""Views of the model. Nothing here names a platform."""
