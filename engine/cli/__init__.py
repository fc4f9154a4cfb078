"""The command line of `fastgcil` and of the recipes."""
