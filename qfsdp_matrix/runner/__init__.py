"""Runs cases on real ranks: a worker directs a crew of ranks through their hosts."""
