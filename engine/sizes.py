"""The size of the paper's stream. The flags' help needs it before NumPy is imported."""

PHASES = 20
PHASE_SIZE = 1000
