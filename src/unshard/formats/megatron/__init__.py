"""What Megatron saves."""
