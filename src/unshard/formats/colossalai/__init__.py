"""What ColossalAI's Booster saves."""
