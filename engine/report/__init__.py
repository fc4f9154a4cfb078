"""Tables and figures from a run folder. Nothing here imports torch."""
