"""Where weights come from: a hub id, a folder or a miniature."""
