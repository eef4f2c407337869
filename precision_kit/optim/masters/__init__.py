"""fp32 masters, their place in an optimizer, and the fp32 sums of half gradients."""
