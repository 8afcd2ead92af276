"""The copy loss, fused with the vocabulary projection."""
