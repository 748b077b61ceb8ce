"""What knows no reinforcement learning: files, messages, random streams, moments and trees."""
