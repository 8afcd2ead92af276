"""Reading rows and documents, and turning training pairs into batches."""
