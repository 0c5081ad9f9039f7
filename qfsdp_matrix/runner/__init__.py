"""Jobs in, observed outcomes out: a worker directs a group of ranks through their hosts."""
