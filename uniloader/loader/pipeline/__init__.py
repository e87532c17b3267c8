"""The stages that turn rows of dataset indices into a batch."""
