"""Whether a result is right: varied inputs, observed effects, and a tolerance from the reference's own error."""
