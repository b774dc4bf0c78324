"""What comes out of a model: tokens, labels and embeddings."""
