"""Using a trained model: generation, scoring and export."""
