"""What the two training loops share."""
