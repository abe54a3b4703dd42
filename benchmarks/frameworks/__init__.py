"""Each framework with its integration, beside the stock framework."""
