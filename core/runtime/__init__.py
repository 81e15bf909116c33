"""The files that are copied, as they are, into an exported package. They import only torch and each other."""
