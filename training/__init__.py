"""What a researcher edits: the update, the losses, the optimizers, the recipe and the batches."""
