"""One run: its step, its phases and the device that it shares with others."""
