"""The public ops of linear attention."""
