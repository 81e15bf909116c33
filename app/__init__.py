"""The workbench and the command line: thin layers over the search and the store."""
