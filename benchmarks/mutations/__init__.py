"""The parts of the mutation benchmark that run in workers."""
