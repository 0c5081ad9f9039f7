"""Renders results. Nothing here reads anything else, or imports torch."""
