"""Which quantizers spoil the outputs, why, and the least that has to change."""
