"""Run something and measure it."""
