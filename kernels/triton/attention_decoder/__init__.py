"""The attention decoder's recurrence: three launches per step in the forward pass, and four in the backward pass."""
