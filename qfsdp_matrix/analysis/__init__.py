"""What results mean. Nothing here reads anything else, or imports torch."""
