"""What an artifact's weights and settings show, without running it."""
