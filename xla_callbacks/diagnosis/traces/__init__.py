"""Rules over the figures of a trace."""
