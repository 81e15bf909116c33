"""Claude as a proposer. Only `client` imports the Anthropic SDK."""
