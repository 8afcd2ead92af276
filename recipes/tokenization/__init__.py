"""The tokenizer interfaces, word and sentence splitting, and the word-level tokenizer."""
