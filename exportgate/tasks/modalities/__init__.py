"""What goes into a model: prompts, text, images and sound."""
