"""What each chart shows, worked out apart from its drawing."""
