"""The public ops of softmax attention, and the merge of their results."""
