"""From a batch to the model's output and its loss."""
