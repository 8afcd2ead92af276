"""Running a trained model on documents."""
