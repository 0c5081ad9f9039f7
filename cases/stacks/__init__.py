"""Models that come from outside the kit: through transformers, or from a user's file."""
