"""Turns winners into a package, and a package into a folder, a commit or a patch. Nothing here imports torch."""
