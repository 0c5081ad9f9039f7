"""Jobs in, observed outcomes out: a worker directs a crew of ranks through their hosts."""
