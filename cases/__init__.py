"""The suite: models, scenarios, checks and ops. The core finds it through `catalog`."""
